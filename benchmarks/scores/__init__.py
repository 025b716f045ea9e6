"""What benchmarks/learning.py runs, how results are kept, and how they are shown."""
