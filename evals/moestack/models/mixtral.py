"""Mixtral."""

from moestack.architecture import Architecture


class Mixtral(Architecture):
    windows = "all"
