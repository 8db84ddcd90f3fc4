"""A model's files: finding them, and reading their settings, tokenizer and tensors."""
