"""Maintains a store: merges duplicates, removes records, checks for damage, exports, and renews vectors."""
