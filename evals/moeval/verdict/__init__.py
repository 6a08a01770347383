"""Verdicts: pure functions of a run and its references."""
