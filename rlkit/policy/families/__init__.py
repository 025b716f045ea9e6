"""The mathematics that a family of algorithms shares."""
