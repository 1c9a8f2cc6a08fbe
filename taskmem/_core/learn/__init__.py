"""The distiller: asks an LLM how a batch of runs should change a scope's playbook, and makes the edits."""
