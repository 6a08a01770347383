"""The experts, attention and the router recomputed in float32, with how far rounding can move each."""
