"""Second stage: turn PyTorch's operations into statements."""
