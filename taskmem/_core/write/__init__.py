"""Stores runs with their steps, verdicts and the advice they were given, and notes (remembered facts)."""
