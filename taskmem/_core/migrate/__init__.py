"""Converts records that earlier releases wrote (formats 1 and 2), in a store or in an export file."""
