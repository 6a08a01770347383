"""Engines turn requests into replies. Only this package touches `moestack`."""
