"""The three ways to run a checkpoint: tuned, general and unbatched."""
