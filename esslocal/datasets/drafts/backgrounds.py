"""Decides which images without a label file are backgrounds, and so must not be drafted.

With a `data.yaml` or a Darknet list, a missing label file marks a background. It is also what an
image looks like before anybody has labelled it.
"""

from esslocal.datasets.dataset import Dataset
from esslocal.formats.annotations.image_matching import Source
from esslocal.settings import EmptyImages

_MAX_BACKGROUND_FRACTION = 1 / 3
"""A split with a larger fraction of images without a label file is taken to be unfinished."""


def find_implicit_backgrounds(source: Source, empty_images: EmptyImages) -> dict[str, bool]:
    """Map each image that is a background by having no label file to whether it must remain one.

    `empty_images` is the setting `data.empty_images`.
    """
    if not source.implicit_backgrounds:
        return {}
    split_index = Dataset(source).split_index
    backgrounds: dict[str, bool] = {}
    for split in source.split_lists:
        entries = split_index.get_members(split).values()
        images = [entry.image for entry in entries if entry.background and entry.image]
        is_finished = len(images) <= _MAX_BACKGROUND_FRACTION * len(entries)
        backgrounds |= dict.fromkeys(images, is_finished or empty_images == "background")
    return backgrounds
