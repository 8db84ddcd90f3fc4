"""Other servers and libraries, each run from an environment of its own.

A driver is given a model and a number of threads, and answers each line of JSON with another:

- `{"method": "generate", "prompts": [[id, ...], ...], "new": N}`: for each prompt, the seconds until each new token.
- `{"method": "save_logits", "ids": [id, ...], "logits_file": PATH}`: null, once numpy has saved each id's logits there.
"""
