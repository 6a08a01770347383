canary:
  - accuracy: 100.0
    dtype: bfloat16
    num_samples: 4
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 1
        max_gen_toks: 64
      recorded: '2026-12-25'
      evidence: evidence/canary_math/canary-bfloat16-11162cb9.json
      sha256: 11162cb9d1e7cf40ed872cbd7fff873436aaf126c2d525219db3f6d3c966fbed
