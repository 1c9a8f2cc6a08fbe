"""Turns rules, notes and examples from past runs into the block of advice for an agent's prompt."""
