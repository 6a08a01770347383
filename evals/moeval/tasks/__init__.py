"""Tasks: which items run, their prompts, and their scores. lm-eval owns the wording and the metrics."""
