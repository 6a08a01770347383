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
      evidence: evidence/canary_choice/canary-bfloat16-4de39c66.json
      sha256: 4de39c66164c59878c0bba6926dedf8e5c7d6c880cf0e76734f64a98923c2d68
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
      evidence: evidence/canary_choice/canary-bfloat16-11f1ddf3.json
      sha256: 11f1ddf3c44bfd8abfdf65d15f137f42d3593903c5fa421afacb7380591d300b
  - accuracy: 81.152
    dtype: float32
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-25'
      evidence: evidence/canary_choice/canary-float32-40787a93.json
      sha256: 40787a93f1ce08f07e69dd63595766a1734d6283053bc77ea1495a47983684f4
