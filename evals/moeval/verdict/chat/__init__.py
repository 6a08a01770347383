"""The chat check: a server's template, tokenizer and stream, held against the checkpoint's own."""
