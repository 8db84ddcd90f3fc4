"""Which sequences run, on which KV blocks, and with how many tokens. Nothing here needs torch."""
