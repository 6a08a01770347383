canary:
  - accuracy: 81.152
    dtype: bfloat16
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-26'
      evidence: evidence/canary_choice/canary-bfloat16-3b448f1a.json
      sha256: 3b448f1a97438fdfbeb412fcc73e8b6c1927ba577f0acd8053fbfbd631509991
  - accuracy: 81.152
    dtype: bfloat16
    quant_algo: FP8_BLOCK_SCALES
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-26'
      evidence: evidence/canary_choice/canary-bfloat16-1906c149.json
      sha256: 1906c149371a6362cdf7c26b521140608ee156339d3054358d752049a145857c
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
