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
