"""From a checkpoint's tensors to the tuned decoder."""
