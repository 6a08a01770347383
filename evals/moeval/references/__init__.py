"""Stored references: YAML rows, and the evidence behind each."""
