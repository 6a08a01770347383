canary:
  - accuracy: 83.203
    dtype: bfloat16
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 1
        max_gen_toks: 64
      recorded: '2026-12-26'
      evidence: evidence/canary_math/canary-bfloat16-0c3fba30.json
      sha256: 0c3fba301d4d201345204a31460a21abff314ad3212af3b16c2babcc589eac3f
  - accuracy: 83.203
    dtype: bfloat16
    quant_algo: FP8_BLOCK_SCALES
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 1
        max_gen_toks: 64
      recorded: '2026-12-25'
      evidence: evidence/canary_math/canary-bfloat16-16e8fb21.json
      sha256: 16e8fb21de119491e4618c625f78cba4c2952980921af86b2447f102186b9908
  - accuracy: 83.203
    dtype: float32
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 1
        max_gen_toks: 64
      recorded: '2026-12-25'
      evidence: evidence/canary_math/canary-float32-7474195e.json
      sha256: 7474195e4dd4eddec47600be244132620e6a71fccd412ab7aac83a795f257fe8
