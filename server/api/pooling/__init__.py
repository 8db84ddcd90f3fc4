"""Embeddings, reranking and classification: the routes of a model that pools."""
