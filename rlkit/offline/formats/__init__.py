"""One module for each file format, with its `read` and `write`, and the parts that they share."""
