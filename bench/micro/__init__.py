"""Microbenchmarks, run by `make microbench`. See docs/microbench.md."""
