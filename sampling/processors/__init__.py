"""Logits processors: the chain that runs them, and the built-in ones."""
