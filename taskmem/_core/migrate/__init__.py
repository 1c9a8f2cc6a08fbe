"""Brings stores and exports of formats 1 and 2 up to date."""
