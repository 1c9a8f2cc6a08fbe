"""A playbook's versions, the check of a change to it, and its Markdown file."""
