"""Readers and writers of detection results."""
