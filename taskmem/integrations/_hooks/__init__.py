"""Memory for coding agents, through their hook events."""
