"""Chooses the splits on which a sweep compares its variants, without using a test image."""

from pathlib import Path

from msgspec.structs import replace

from esslocal.datasets.dataset import Dataset
from esslocal.datasets.holdout import draw_holdout
from esslocal.pipeline.workdir import RunOptions
from esslocal.utils.errors import InputError, format_count, log
from esslocal.utils.files import write_bytes


def choose_sweep_options(
    dataset: Dataset, options: RunOptions, validation_split: str | None, output_directory: Path
) -> tuple[RunOptions, RunOptions | None]:
    """Return the options of a sweep's validation runs, and of its test runs if it has any.

    `options` and `validation_split` are the user's. An `options.test_split` that is the validation
    split requests no test runs. If there is no validation split and no `options.fold_count`, one is
    held out of the training split and listed in `output_directory`.
    """
    index, train, test = dataset.split_index, options.train_split, options.test_split
    test = None if (test or "").lower() == "none" else test
    if options.fold_count:
        validation_split = train or index.choose_fold_split()
        validation_options = replace(options, test_split=None)
    else:
        if validation_split := validation_split or _find_validation_split(dataset, train, test):
            if train and index.list_shared_ids(train, validation_split):
                train = f"{train}-without-{validation_split}"
        else:
            train = train or dataset.choose_splits(None, test)[0]
            train, validation_split = _write_holdout_lists(dataset, train, output_directory)
        validation_options = replace(options, train_split=train, test_split=validation_split)
        if test and index.resolve_name(test) == index.resolve_name(validation_split):
            test = None
    if not test:
        return validation_options, None
    if shared_ids := index.list_shared_ids(validation_split, test):
        raise InputError(
            f"the test split {test} has {format_count(len(shared_ids), 'image')} of the validation "
            f"split {validation_split}, such as {shared_ids[0]}; choose disjoint splits"
        )
    dataset.choose_splits(options.train_split, test)  # This raises now, not after the whole grid.
    return validation_options, replace(options, fold_count=None)


def _find_validation_split(dataset: Dataset, train: str | None, test: str | None) -> str | None:
    """Return the dataset's validation split, or None if it has none that suits these splits."""
    index = dataset.split_index
    if not index.holdout_names:
        return "val" if "val" in index.names and index.get_members("val") else None
    # A generated split is drawn from all images, so it may overlap any split that the user names.
    requested_names = {index.resolve_name(name) for name in (train, test) if name}
    return index.holdout_names[1] if requested_names <= {*index.holdout_names} else None


def _write_holdout_lists(dataset: Dataset, split: str, output_directory: Path) -> tuple[str, str]:
    """Divide `split`, and return the paths of the list files of its training and held-out parts."""
    images, members = dataset.read(split), dataset.split_index.get_members(split)
    groups = dataset.group_images({image.id: members[image.id] for image in images})
    if not (held_out_ids := draw_holdout(images, groups)):
        raise InputError(
            f"{dataset.root}: split {split} has too few labelled images to validate on"
        )
    log.info(
        "validating on %s held out of %s; --val-split or --folds selects others",
        format_count(len(held_out_ids), "image"),
        split,
    )
    train_path, validation_path = (
        output_directory / f"holdout-{name}.txt" for name in ("train", "val")
    )
    for path, ids in ((train_path, members.keys() - held_out_ids), (validation_path, held_out_ids)):
        write_bytes(path, "".join(f"{id}\n" for id in sorted(ids)).encode())
    return str(train_path), str(validation_path)
