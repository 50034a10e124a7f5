"""Assigns images to cross-validation folds, stratified by class and in whole units."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from esslocal.boxes import Annotation
from esslocal.datasets.holdout import hash_id
from esslocal.formats.annotations.class_names import casefold_label, to_image_level
from esslocal.utils.errors import InputError


def assign_folds(
    images: Sequence[Annotation], units: Mapping[str, str], fold_count: int
) -> dict[str, int]:
    """Map the id of each of `images` to a fold index from 0 to `fold_count - 1`.

    `units` is the result of `holdout.assign_units`. Large units and rare classes are assigned
    first, each unit to the fold with the fewest images of its rarest class, and then with the
    fewest images. The result depends on no seed, so runs on one dataset share their folds.
    """
    sizes, classes = Counter(units.values()), defaultdict[str, Counter[str]](Counter)
    if not 2 <= fold_count <= len(sizes):
        raise InputError(
            f"--folds must be from 2 to {len(sizes)}, the number of independent images (duplicates "
            f"and the frames of a clip count as one); got {fold_count}"
        )
    for image in images:
        labels = to_image_level(image).image_labels
        classes[units[image.id]].update(map(casefold_label, labels or ("",)))
    totals = Counter(label for counts in classes.values() for label in counts.elements())
    rarest = {unit: min((totals[label], label) for label in classes[unit]) for unit in sizes}

    fold_sizes, fold_classes = [0] * fold_count, [Counter[str]() for _ in range(fold_count)]
    fold_by_unit = {}
    for unit in sorted(sizes, key=lambda unit: (-sizes[unit], rarest[unit], hash_id(unit))):
        loads = [counts[rarest[unit][1]] for counts in fold_classes]
        fold_by_unit[unit] = fold = min(zip(loads, fold_sizes, range(fold_count), strict=True))[2]
        fold_sizes[fold] += sizes[unit]
        fold_classes[fold].update(classes[unit])
    return {image.id: fold_by_unit[units[image.id]] for image in images}
