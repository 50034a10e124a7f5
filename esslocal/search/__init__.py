"""Efficient subwindow search (ESS): find the box that maximizes a quality function.

"The report" in this package is Blaschko, Hofmann and Lampert, *Efficient Subwindow Search for
Object Localization*, and section numbers such as §5.3 refer to it. "The talk" is the later slides
on global and local context kernels.
"""

from esslocal.search.check import check_bound
from esslocal.search.core.box_sets import BoxSet
from esslocal.search.core.branch_and_bound import Budget
from esslocal.search.core.quality import Quality
from esslocal.search.core.score_maps import Found, Points, Words
from esslocal.search.max_subarray.best_box import best_box, best_box_of_points, best_boxes
from esslocal.search.qualities.custom import Custom
from esslocal.search.qualities.density import Density
from esslocal.search.qualities.histograms import BinaryHistogram, Histogram
from esslocal.search.qualities.iou import Apart, OverlapLoss
from esslocal.search.qualities.linear import Likelihood, Mask, Pyramid, Ring, Sum
from esslocal.search.qualities.patterns import Pattern, Patterns, Relation
from esslocal.search.qualities.prior import Prior
from esslocal.search.qualities.shapes import Circle, Ellipse, Rotated
from esslocal.search.solve import maximise, several

__all__ = [
    "Apart",
    "BinaryHistogram",
    "BoxSet",
    "Budget",
    "Circle",
    "Custom",
    "Density",
    "Ellipse",
    "Found",
    "Histogram",
    "Likelihood",
    "Mask",
    "OverlapLoss",
    "Pattern",
    "Patterns",
    "Points",
    "Prior",
    "Pyramid",
    "Quality",
    "Relation",
    "Ring",
    "Rotated",
    "Sum",
    "Words",
    "best_box",
    "best_box_of_points",
    "best_boxes",
    "check_bound",
    "maximise",
    "several",
]
