"""The rules that the drift check applies to a checkpoint's own probes: by direction, by expert and by length."""
