"""Recomputes rows of a running stack in float32. Like a fault, it is patched in from outside."""
