canary:
  - accuracy: 84.375
    dtype: bfloat16
    num_samples: 32
    moeval:
      format: 1
      source: self-recorded
      protocol:
        num_fewshot: 1
        max_gen_toks: 64
      recorded: '2026-12-29'
      evidence: evidence/canary_math/canary-bfloat16-10271273.json
      sha256: 10271273e4ae99f242ef9f96aeb081b876f00e72d5dc3939f0d52c517a9603c3
