"""Speed beside peers, in one run: `python -m benchmarks`."""
