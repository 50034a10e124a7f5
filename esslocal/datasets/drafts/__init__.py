"""Drafts (pre-annotations): writing them, and telling them from a person's labels."""
