"""The inference steps of format-2 models and exports that differ from those of later ones."""
