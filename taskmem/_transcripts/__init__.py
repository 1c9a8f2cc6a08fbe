"""One reader for each format of agent log."""
