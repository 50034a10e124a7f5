"""From files to a dataset: discovery, splits and validation."""
