"""Chroma, embedders and chat clients, behind the protocols of the core."""
