"""Named rewrites of a loaded model. `fuse_moe` is not here: `loading.stacking` does it as the weights are read."""
