canary:
  - accuracy: 84.375
    dtype: bfloat16
    quant_algo: FP8_BLOCK_SCALES
    num_samples: 32
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 1
        max_gen_toks: 64
      recorded: '2026-12-29'
      evidence: evidence/canary_math/canary-bfloat16-54d1f4a7.json
      sha256: 54d1f4a7bbe946089c4811786b65fad696e5fbcdcaf9efbbd91b661a74633ff7
