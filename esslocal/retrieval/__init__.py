"""Subimage retrieval: the boxes of a collection that best match an example (Lampert, 2009)."""
