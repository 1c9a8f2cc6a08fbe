"""Takes notes on what a user says, with an LLM of its own or inside the main model's reply."""
