"""Turns examples into quotes, and rules, quotes and notes into the block."""
