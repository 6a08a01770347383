"""Runs requests in batches: scheduler, KV cache, CUDA graphs and ranks."""
