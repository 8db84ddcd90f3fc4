"""/v1/responses: a chat request on the way in, and output items on the way out."""
