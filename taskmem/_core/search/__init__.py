"""Finds the stored rules, steps and notes that are relevant to an agent's current request."""
