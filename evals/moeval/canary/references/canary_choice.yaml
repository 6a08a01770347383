canary:
  - accuracy: 81.152
    dtype: bfloat16
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-25'
      evidence: evidence/canary_choice/canary-bfloat16-beda512f.json
      sha256: beda512f525663818bb330a7f7ecad11b2a7d7af63ce4294a3ee95a3c3818031
  - accuracy: 81.152
    dtype: bfloat16
    quant_algo: FP8_BLOCK_SCALES
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-25'
      evidence: evidence/canary_choice/canary-bfloat16-cd949a5a.json
      sha256: cd949a5a454334033377bfcc95d4260b66689c24c7da3551d6af4521d1f1b776
  - accuracy: 81.152
    dtype: float32
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-25'
      evidence: evidence/canary_choice/canary-float32-494e5482.json
      sha256: 494e54825f8f17005f2a887beed786aa54e837c1cc7ead755f96abd5cb075e1f
