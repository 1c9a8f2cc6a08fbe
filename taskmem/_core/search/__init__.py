"""Finds the stored rules, steps and notes (remembered facts) that bear on an agent's current request."""
