"""What several dialects need. No dialect imports another."""
