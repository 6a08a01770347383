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
      recorded: '2026-12-25'
      evidence: evidence/canary_math/canary-bfloat16-7bedb7f3.json
      sha256: 7bedb7f31e0c35280e1f831ab16579b488e1a85fb0a2fca0c944594d0a0c297a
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
      evidence: evidence/canary_math/canary-bfloat16-5e79f033.json
      sha256: 5e79f033e59d8bc242a1784259c194fefe219ce8f2549c0c086a56f15d3ac066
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
      evidence: evidence/canary_math/canary-float32-277fc83d.json
      sha256: 277fc83d115342c28f04e66c97289019b5177a948c731bbbb0a238448bf94f00
