"""Ultralytics' `data.yaml`: parsing its class names and resolving its paths."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.paths import (
    IMAGE_SUFFIXES,
    filter_by_suffix,
    is_outside_root,
    list_files,
    list_normal_forms,
    list_path_suffixes,
    resolve_listed_path,
    strip_suffix,
)
from esslocal.utils.text_io import read_bytes, read_lines, read_text

ClassNames = dict[int, str]
"""Class names by YOLO class id."""


class DataYaml(NamedTuple):
    """The dataset that a `data.yaml` describes. Paths are relative to `root`, and may leave it."""

    root: Path
    files: list[str]
    class_names: ClassNames
    split_lists: dict[str, list[str]]
    """Each split's directories or list files."""
    has_keypoints: bool
    missing_val_path: str | None
    """The value of `val`, if that path does not exist."""
    warnings: list[str]


def is_data_yaml(path: Path) -> bool:
    """Return whether a YAML file is named `data.yaml` or has a `names` key."""
    return path.name == "data.yaml" or bool(
        re.search(rb"\bnames\W?\s*:", read_bytes(path, limits.MAX_TABLE_BYTES))
    )


def read_data_yaml(path: Path, directory_files: list[str] | None = None) -> DataYaml:
    """Read a `data.yaml`, and resolve its paths as Ultralytics does.

    A path that does not exist, as after a move from another machine, falls back to its longest
    trailing part that does. `directory_files` avoids listing the file's directory again.
    """
    settings = load_yaml(path)
    class_names = parse_class_names(path, settings)
    declared = {split: _parse_paths(settings.get(split)) for split in ("train", "val", "test")}
    if not declared["val"]:
        declared["val"] = _parse_paths(settings.get("validation") or settings.get("valid"))
    root = _find_root(path.parent, _parse_paths(settings.get("path")), declared["train"])

    split_lists: dict[str, list[str]] = {}
    missing_val_path, warnings = None, []
    has_local_images = filter_by_suffix(directory_files or (), *IMAGE_SUFFIXES)
    if has_local_images and not root.is_relative_to(path.parent):
        warnings.append(f"{path}: its path resolves to {root}, so the images are read from there")
    for split, split_paths in declared.items():
        for split_path in split_paths:
            resolved = _resolve_exact_path(root, split_path)
            if not resolved and (resolved := _resolve_moved_path(root, split_path)):
                warnings.append(
                    f"{path.name}: {split_path} does not exist, so {split} is {resolved}"
                )
            if resolved:
                split_lists.setdefault(split, []).append(resolved)
            elif split == "train" or len(split_paths) > 1:
                raise InputError(
                    f"{path}: {split} is {split_path!r}, not found in {root}; correct it"
                )
            elif split == "val":  # Exports declare `val` and `test` whether or not they exist.
                missing_val_path = split_path
                warnings.append(
                    f"{path.name}: val is {split_path!r}, which does not exist; it is not used"
                )

    if directory_files is None or root != path.parent:
        directory_files = list_files(root)
    files = set(directory_files)
    for split_paths in split_lists.values():
        for split_path in split_paths:
            files.update(_iter_external_files(root, split_path))
    has_keypoints = "kpt_shape" in settings
    return DataYaml(
        root, sorted(files), class_names, split_lists, has_keypoints, missing_val_path, warnings
    )


def load_yaml(path: Path) -> dict[str, Any]:
    """Load a YAML mapping with every scalar as a string, to preserve class names such as `no`."""
    import yaml  # type: ignore[import-untyped, unused-ignore]

    try:
        settings = yaml.load(read_text(path, limits.MEGABYTE), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not YAML ({' '.join(str(error).split())}); repair it") from None
    return settings if isinstance(settings, dict) else {}


def parse_class_names(path: Path, settings: dict[str, Any]) -> ClassNames:
    """Parse `names`. With only the class count `nc`, generate names as Ultralytics does."""
    names, class_count = settings.get("names"), str(settings.get("nc"))
    if names is None and class_count.isdecimal() and len(class_count) < 6:
        names = [f"class_{class_id}" for class_id in range(int(class_count))]
    names_by_id = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names_by_id, dict) or not all(
        str(class_id).isdecimal() and isinstance(name, str)
        for class_id, name in names_by_id.items()
    ):
        raise InputError(f"{path}: write 'names' as a list of classes, such as names: [cat, dog]")
    return {int(class_id): name for class_id, name in names_by_id.items()}


def get_label_path(image: str) -> str:
    """Return Ultralytics' label path for `image`: the last `images` component becomes `labels`."""
    return "/labels/".join(f"/{strip_suffix(image)}.txt".rsplit("/images/", 1))[1:]


def _parse_paths(value: object) -> list[str]:
    """Return the non-null strings in a YAML scalar or list."""
    items = value if isinstance(value, list) else [value]
    return [
        item.replace("\0", "?")
        for item in items
        if isinstance(item, str) and item not in ("", "null", "~")
    ]


def _find_root(yaml_directory: Path, root_paths: list[str], train_paths: list[str]) -> Path:
    """Return the first resolution of `path:` that has a training path, else `yaml_directory`.

    Ultralytics resolves `path:` from its working directory, or from `datasets` in that.
    """
    candidates = [
        candidate
        for root_path in root_paths
        for base in (yaml_directory, *yaml_directory.parents, Path.cwd())
        for candidate in (base / root_path, base / "datasets" / root_path)
    ]
    roots = (
        root
        for resolve in (_resolve_exact_path, _resolve_moved_path)
        for root in (*candidates, yaml_directory)
        if os.access(root, os.F_OK) and any(resolve(root, path) for path in train_paths)
    )
    return Path(os.path.normpath(next(roots, yaml_directory)))


def _filter_existing(root: Path, paths: Iterable[str]) -> Iterator[str]:
    forms = (form for path in paths for form in list_normal_forms(path))
    return (form for form in forms if os.access(root / form, os.F_OK))


def _resolve_exact_path(root: Path, path: str) -> str | None:
    """Resolve `path` as written or, as Roboflow exports require, without its first `../`."""
    variants = (resolve_listed_path(root, "", text)[0] for text in (path, path.removeprefix("../")))
    resolved = next(_filter_existing(root, variants), None)
    # It may lead back into the root, through a symlink or through the root's own name.
    if resolved and is_outside_root(resolved):
        real_path = Path(os.path.realpath(root / resolved))
        if real_path.is_relative_to(root):
            return real_path.relative_to(root).as_posix()
    return resolved


def _resolve_moved_path(root: Path, path: str) -> str | None:
    endings = (ending for ending in list_path_suffixes(path) if ending and ".." not in ending)
    return next(_filter_existing(root, map(posixpath.normpath, endings)), None)


def _iter_external_files(root: Path, split_path: str) -> Iterator[str]:
    """Yield the images and labels outside `root` that a directory or list file refers to."""
    if not (root / split_path).is_dir():
        for line in read_lines(root / split_path).values():
            image = resolve_listed_path(root, split_path, line)[0]
            if is_outside_root(image) and "\0" not in image:
                for path in (image, get_label_path(image)):
                    yield from islice(_filter_existing(root, [path]), 1)
    elif is_outside_root(split_path):
        for directory in {split_path, posixpath.dirname(get_label_path(f"{split_path}/x.jpg"))}:
            if (root / directory).is_dir():
                yield from (f"{directory}/{file}" for file in list_files(root / directory))
