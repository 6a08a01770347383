"""Named rewrites of a loaded model. `fuse_moe` runs during loading; the others after it."""
