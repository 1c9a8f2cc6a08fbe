"""Splits the caller's messages into a run's steps, and inserts advice into those messages."""
