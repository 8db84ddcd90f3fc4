"""From a command line or a config file, ours or vLLM's, to the flags that `flags.py` declares."""
