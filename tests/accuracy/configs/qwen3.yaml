protocol: trtllm

dtype: bfloat16
moe_backend: triton
kv_cache_config:
  free_gpu_memory_fraction: 0.9
