protocol: trtllm

dtype: bfloat16
moe_backend: triton
