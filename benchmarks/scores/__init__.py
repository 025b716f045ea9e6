"""What benchmarks/learning.py runs; and how it and its like keep and show their results."""
