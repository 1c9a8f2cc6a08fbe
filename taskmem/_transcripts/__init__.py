"""Readers for the files that agents and benchmarks write. Each format is recognised by its content."""
