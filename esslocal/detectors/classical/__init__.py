"""The `words` and `pooled` families, which search encoded local features, and their shared base.

Section numbers (§) refer to Blaschko, Hofmann and Lampert, "Efficient Subwindow Search for Object
Localization".
"""
