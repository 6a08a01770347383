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
      evidence: evidence/canary_math/canary-bfloat16-7dc35686.json
      sha256: 7dc35686ded8c55150f3fb58b6af28e8afeb562a8a3831ac03f33ca0c608f5c9
