ibm-granite/granite-3.1-1b-a400m-instruct:
  - accuracy: 30.351
    dtype: bfloat16
    num_samples: 570
    moeval:
      format: 1
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-25'
      evidence: evidence/mmlu/ibm-granite-granite-3-1-1b-a400m-instruct-bfloat16-014e5ff6.json
      sha256: 014e5ff6d9509d72e5b9d2d2bbdd696c50652c50d3ad5983912bb1b6fe2ece0c
google/gemma-4-26B-A4B-it:
  - accuracy: 75
    moeval:
      format: 1
      source: published
      citation: reported in TensorRT-LLM pull request 12955; never run here
      protocol:
        style: trtllm
        num_fewshot: 5
        apply_chat_template: true
        max_gen_toks: 2
