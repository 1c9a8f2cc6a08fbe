"""Brings the records of formats 1 and 2 up to date, for a store and for an export."""
