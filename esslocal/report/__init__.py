"""Metric tables, visualizations and the HTML report."""
