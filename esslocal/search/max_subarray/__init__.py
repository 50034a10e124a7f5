"""The 2-D maximum subarray problem: the best box for a plain sum of scores."""
