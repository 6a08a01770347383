"""Runs one experts kernel by itself, for `moeval kernel`."""
