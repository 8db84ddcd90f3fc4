"""JSON Schemas, from how people write them to what a grammar can enforce."""
