"""Local image descriptors, their encoding, and their pooling over boxes."""
