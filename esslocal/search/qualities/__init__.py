"""The public quality functions, each with its bound."""
