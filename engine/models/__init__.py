"""The ways to run a checkpoint: our tuned decoder and encoder, or transformers' model."""
