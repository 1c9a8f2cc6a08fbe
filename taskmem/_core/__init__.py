"""Records, stages and the memory itself. Nothing here imports an edge."""
