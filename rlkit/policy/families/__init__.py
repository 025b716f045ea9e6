"""The mathematics of natural gradients, and of search in weight space."""
