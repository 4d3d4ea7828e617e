"""Benchmarks of real engines on kvcore, beside their own caches."""
