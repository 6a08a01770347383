"""From a checkpoint to a model whose experts are the stack's."""
