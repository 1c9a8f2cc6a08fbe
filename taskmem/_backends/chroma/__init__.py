"""The Chroma store."""
