"""The adapters to outside systems: the Chroma store, embedding models and chat models."""
