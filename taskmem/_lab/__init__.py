"""Measuring a memory, and searching for a better policy."""
