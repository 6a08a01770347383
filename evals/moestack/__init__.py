"""A fused Mixture-of-Experts inference stack on transformers' model classes."""
