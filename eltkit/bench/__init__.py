"""The benchmarks behind each figure in the docs, one module each."""
