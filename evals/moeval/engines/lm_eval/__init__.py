"""A model class from lm-eval's registry as an engine."""
