"""Runs any detector over batches and tiles, and turns its detections into shapes and drafts."""
