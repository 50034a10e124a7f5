"""The branch-and-bound loop and its data structures."""
