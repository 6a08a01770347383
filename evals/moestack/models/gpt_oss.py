"""gpt-oss: experts with biases, a layout of their own and a clamped activation."""

from moestack.activation import Activation
from moestack.architecture import Architecture, ExpertLayout, Routing


class GptOss(Architecture):
    expert_layout = ExpertLayout(biased=True, interleaved=True, transposed=True)
    windows = "by_layer"

    @property
    def routing(self) -> Routing:
        return Routing()

    def activation(self) -> Activation:
        config = self.config
        return Activation("clamped", getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))
