"""Rejects an output path at which a model's results would be read as a person's labels."""

import os
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path

from esslocal.datasets.root_discovery import find_enclosing_dataset, get_annotation_scope
from esslocal.formats.annotations.image_matching import Source
from esslocal.formats.annotations.split_names import get_image_group
from esslocal.formats.results.writer import PER_IMAGE_SUFFIXES
from esslocal.utils.errors import InputError
from esslocal.utils.overwrite import is_unmodified_output


def check_results_output(output: Path | None, format_name: str, images: Iterable[Path]) -> None:
    """Raise an `InputError` if results at `output` would be read as the labels of `images`.

    That holds for an annotation format (`voc`, `yolo`, `labelme` or `coco-dataset`) in the
    images' directory, in the matching label directory, or elsewhere in their dataset.
    """
    is_per_image = format_name in PER_IMAGE_SUFFIXES
    if output is None or not (is_per_image or format_name == "coco-dataset"):
        return
    output_directory = output.resolve() if is_per_image else output.parent.resolve()
    paths = {image.parent.resolve() / image.name for image in images}
    checked_roots: set[Path] = set()
    for directory in sorted({path.parent for path in paths}):
        if directory.anchor != output_directory.anchor:
            continue
        root = _find_shared_root(directory, output_directory)
        if root is None and checked_roots.isdisjoint((directory, *directory.parents)):
            with suppress(InputError):  # A dataset that cannot be read yields no labels.
                source = find_enclosing_dataset(directory)
                checked_roots.add(source.root)
                if _is_read_by_dataset(source, output.resolve(), is_per_image, paths):
                    root = source.root
        if root:
            raise InputError(
                f"-o {output}: {format_name} results there would be read as a person's labels "
                f"for the images in {root}; run `esslocal prelabel` or `esslocal find --drafts` "
                "to write drafts, or choose a path outside that directory"
            )


def _find_shared_root(image_directory: Path, output_directory: Path) -> Path | None:
    """Return the directory in which the two would form a dataset by their paths alone, if any."""
    root = Path(os.path.commonpath([image_directory, output_directory]))
    image_group, output_group = (
        get_image_group("/".join(directory.relative_to(root).parts))
        for directory in (image_directory, output_directory)
    )
    # `-o results/` for images in the working directory names a separate directory.
    is_subdirectory = root == image_directory and root != Path.cwd().resolve()
    return root if image_group == output_group or is_subdirectory else None


def _is_read_by_dataset(
    source: Source, output: Path, is_per_image: bool, images: Set[Path]
) -> bool:
    """Return whether `source` is a labelled dataset that would use `output` for any of `images`."""
    if not output.is_relative_to(source.root):
        return False
    entries = [entry for entry in source.entries if entry.file and entry.image]
    label_files = {
        file
        for file, is_listing in {str(entry.file): entry.listed_name for entry in entries}.items()
        if not (source.root / file).is_relative_to(output)
        and not (is_listing and is_unmodified_output(source.root / file))
    }
    labelled_images = {source.root / str(entry.image) for entry in entries if entry.labelled}
    scopes = {
        source.root / ("" if source.split_lists else get_annotation_scope(entry))
        for entry in entries
        if entry.file in label_files
    }
    return any(
        not scopes.isdisjoint(image.parents)
        for image in (images - labelled_images if is_per_image else images)
    )
