canary:
  - accuracy: 84.375
    dtype: bfloat16
    num_samples: 32
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 1
        max_gen_toks: 64
      recorded: '2026-12-29'
      evidence: evidence/canary_math/canary-bfloat16-04bbbd2e.json
      sha256: 04bbbd2e78776828d549d4e8abe2eba40288f8b04c2ea8be650428a04d7e592c
