"""From texts to the ids of an embedding or rerank model, as sentence-transformers makes them."""
