"""File formats, one per module. The only package that converts to or from 1-based coordinates."""
