"""Bounds that several quality functions share."""
