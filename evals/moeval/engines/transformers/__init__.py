"""The reference model: plain transformers. It uses no code of `moestack`."""
