# Gemma 4 26B-A4B on one 80 GB card, with every feature on.
protocol: trtllm
apply_chat_template: true

dtype: bfloat16
moe_backend: triton
max_batch_size: 512
max_num_tokens: 8192
max_seq_len: 8192
moe_max_num_tokens: 4096
kv_cache_config:
  free_gpu_memory_fraction: 0.8
  enable_block_reuse: true
cuda_graph_config:
  enabled: true
  piecewise: true
transforms:
  fuse_moe: {enabled: true}
  multi_stream_moe: {enabled: true}
  mlir_elementwise_fusion: {enabled: true}
