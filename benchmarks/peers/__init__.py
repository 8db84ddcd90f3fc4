"""Other servers and libraries, each run from an environment of its own.

A driver is given a model and a number of threads, and answers each line of JSON with another:

- `{"prompts": [[id, ...], ...], "new": N}`: for each prompt, the seconds until each of its N new tokens.
- `{"ids": [id, ...], "logits_file": PATH}`: null, once the logits after each id are saved there by numpy.
"""
