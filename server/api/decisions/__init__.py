"""/v1/decisions: questions about an input, answered by the odds of their labels."""
