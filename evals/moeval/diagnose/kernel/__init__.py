"""`moeval kernel`: sweeps an experts kernel, and shrinks a failure to its pattern."""
