"""Trains extractors, and compares their answers with other ways to reuse documents."""
