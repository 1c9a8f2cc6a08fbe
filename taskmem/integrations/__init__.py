"""Ways to attach a memory to an agent that already exists."""
