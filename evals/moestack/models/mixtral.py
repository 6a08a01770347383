"""Mixtral."""

from moestack.architecture import Architecture, Routing


class Mixtral(Architecture):
    windows = "all"

    @property
    def routing(self) -> Routing:
        return Routing(float32_weights=True)
