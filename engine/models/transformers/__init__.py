"""transformers' own model, for every other architecture."""
