"""The checks. Each names requests and judges the replies, and none runs an engine or reads a file."""
