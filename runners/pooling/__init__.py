"""The runner of embedding and rerank models: ids in, vectors or scores out."""
