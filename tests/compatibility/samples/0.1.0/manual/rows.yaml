org/model:
  - accuracy: 64.74            # a bare number: gates the score only, under any protocol
    quant_algo: FP8
  - accuracy: 81.152           # written by refresh: gates score, items and drift
    dtype: bfloat16
    num_samples: 2048
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-25'
      evidence: evidence/gsm8k/org-model-bfloat16-4de39c66.json
      sha256: 4de39c66164c59878c0bba6926dedf8e5c7d6c880cf0e76734f64a98923c2d68
