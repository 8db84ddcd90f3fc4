"""The dialects. Each turns its wire model into a job for the pipeline, and token records into its reply."""
