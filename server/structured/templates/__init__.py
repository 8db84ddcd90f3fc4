"""What a chat template can take, and conversations arranged so that it takes them whole."""
