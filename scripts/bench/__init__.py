"""The benchmark's suites and peers. `scripts/benchmark.py` runs them."""
