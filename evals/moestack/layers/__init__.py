"""The modules that the stack puts into a transformers model, and the context that they read."""
