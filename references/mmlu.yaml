ibm-granite/granite-3.1-1b-a400m-instruct:
  - accuracy: 30.702
    dtype: bfloat16
    num_samples: 570
    moeval:
      format: 2
      source: transformers
      protocol:
        num_fewshot: 5
      recorded: '2026-12-29'
      evidence: evidence/mmlu/ibm-granite-granite-3-1-1b-a400m-instruct-bfloat16-4d71b005.json
      sha256: 4d71b005b7950f5de8d5d4d49dd8e4fca008e5da4855b9860ac5ebfb9ed5d00d
      probes: evidence/checkpoints/ibm-granite-granite-3-1-1b-a400m-instruct.probes.17ca1c34c0e89901.npz
      calibration: evidence/checkpoints/ibm-granite-granite-3-1-1b-a400m-instruct.bfloat16.986881386c3a4bcd.npz
google/gemma-4-26B-A4B-it:
  - accuracy: 71.296
    moeval:
      format: 1
      source: published
      citation: TensorRT-LLM's accuracy/references/mmlu.yaml, in the fork zheyuf/TensorRT-LLM at 28f58796; never run here
      protocol:
        style: trtllm
        num_fewshot: 5
        apply_chat_template: true
        max_gen_toks: 2
