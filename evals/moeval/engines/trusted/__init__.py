"""The trusted engine: plain transformers. It shares no code with `moestack`."""
