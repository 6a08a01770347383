canary:
  - accuracy: 81.152
    dtype: bfloat16
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-29'
      evidence: evidence/canary_choice/canary-bfloat16-812361d6.json
      sha256: 812361d6ea4e244d93e132332a65da3078a2ac8ff81b759cc90d30583d0a5cec
  - accuracy: 81.152
    dtype: bfloat16
    quant_algo: FP8_BLOCK_SCALES
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-29'
      evidence: evidence/canary_choice/canary-bfloat16-7376c87e.json
      sha256: 7376c87ef8cbe9edd107dc11ef5e1df206172f93ba156d146253767f0ae42a46
  - accuracy: 81.152
    dtype: float32
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-29'
      evidence: evidence/canary_choice/canary-float32-1df1677c.json
      sha256: 1df1677c27ae0f479779ff44311fc32dbd5977858d759cf834361f1783dcd516
