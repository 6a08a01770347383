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
      recorded: '2026-12-26'
      evidence: evidence/canary_math/canary-bfloat16-90fc6b6a.json
      sha256: 90fc6b6a2a747cc157915d87db7776885da96b96134ffc67ac5aed6bb95cf1d3
