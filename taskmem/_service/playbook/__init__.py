"""Operations on a playbook (a set of rules): its history, testing a change, and its Markdown file."""
