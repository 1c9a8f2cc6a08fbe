"""Keeps a long history inside the context window."""
