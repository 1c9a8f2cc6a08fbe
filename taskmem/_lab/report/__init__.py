"""What a team asks of its memory, for `taskmem stats` and as a page."""
