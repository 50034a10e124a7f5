"""The logic of the commands that combine several packages, independent of Click."""
