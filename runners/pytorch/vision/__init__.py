"""From an image to its embeddings, by transformers' processor and vision tower.

`load.py` builds an `ImageEncoder`, which is all that the runner uses.
"""
