"""Last stage on a GPU: replay a step's operations as CUDA graphs."""
