"""Utilities that know nothing of detection."""
