google/gemma-4-26B-A4B-it:
  - accuracy: 90
    moeval:
      format: 1
      source: published
      citation: reported in TensorRT-LLM pull request 12955; never run here
      protocol:
        style: trtllm
        num_fewshot: 5
        apply_chat_template: true
        max_gen_toks: 256
ibm-granite/granite-3.1-1b-a400m-instruct:
  - accuracy: 22.266
    dtype: bfloat16
    num_samples: 128
    moeval:
      format: 2
      source: transformers
      protocol:
        num_fewshot: 5
        max_gen_toks: 256
      recorded: '2026-12-29'
      evidence: evidence/gsm8k/ibm-granite-granite-3-1-1b-a400m-instruct-bfloat16-c100c9de.json
      sha256: c100c9debcab0f4b16d1b4cc4b02cb570507911d56e60b508a000b8399628d6e
      probes: evidence/checkpoints/ibm-granite-granite-3-1-1b-a400m-instruct.probes.17ca1c34c0e89901.npz
      calibration: evidence/checkpoints/ibm-granite-granite-3-1-1b-a400m-instruct.bfloat16.986881386c3a4bcd.npz
