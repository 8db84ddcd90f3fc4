"""Our own decoder and encoder, for the families that they know."""
