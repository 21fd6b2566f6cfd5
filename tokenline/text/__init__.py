"""Text is made here and nowhere else: prompts to ids, and ids to deltas. No I/O per request.

transformers is imported inside functions. It brings torch, and BentoML's supervisor, which imports
the service but never runs it, would pay seconds and hundreds of megabytes for the two.
"""
