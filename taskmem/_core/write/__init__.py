"""Stores runs with their steps and verdicts, which advice each run was given, and notes."""
