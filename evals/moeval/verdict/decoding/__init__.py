"""The decoding check: what an engine generates, held against its request and its own log-probabilities."""
