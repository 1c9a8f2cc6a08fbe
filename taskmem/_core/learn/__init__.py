"""The distiller: asks an LLM how a batch of runs should change the playbook (the rules), and edits it."""
