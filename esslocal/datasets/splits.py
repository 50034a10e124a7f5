"""Determines the images of each split, and the two splits that a run uses."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from esslocal.datasets.holdout import is_held_out
from esslocal.formats.annotations.image_matching import Entry, Source
from esslocal.formats.annotations.split_names import get_image_group, parse_split_name
from esslocal.utils.errors import InputError
from esslocal.utils.paths import (
    get_basename,
    get_directory,
    is_outside_root,
    match_image_id,
    resolve_listed_path,
)
from esslocal.utils.text_io import make_line_error, read_lines

ALL_SPLIT = "all"

_DEFAULT_PAIRS = (("trainval", "test"), ("train", "val"), ("train", "test"), ("trainval", "val"))
"""The (training, test) splits, in order of preference."""
_DIFFERENCE_OPERATOR = "-without-"
_VOC_PRESENCE_FLAG = re.compile(r"(?<=\S)[\s,;]+[+-]?[01]$")

Members = dict[str, Entry]
"""A split's entries by image id."""
Member = tuple[str, Entry]


def resolve_list_paths(split: str, dataset_path: Path) -> str:
    """Return `split` with absolute paths for its list files in the current directory.

    A file with the same relative path in `dataset_path` has precedence, and is left as it is.
    """

    def resolve_path(name: str) -> str:
        is_list = not name.isalnum() and Path(name).is_file()
        is_local = is_list and not (dataset_path / name).is_file()
        return str(Path(name).absolute()) if is_local else name

    parts = [split] if Path(split).is_file() else re.split(f"([+]|{_DIFFERENCE_OPERATOR})", split)
    return "".join(map(resolve_path, parts))


class SplitIndex:
    """Maps split names to entries. Split lists are read on demand.

    Parameters
    ----------
    source
        The dataset.
    entries
        Its entries, each with its image id.
    draw_holdout
        Returns the ids to test on, among the labelled members that it is given.
    """

    def __init__(
        self, source: Source, entries: list[Member], draw_holdout: Callable[[Members], set[str]]
    ) -> None:
        self._root, self._split_lists, self._entries = source.root, source.split_lists, entries
        self._has_yolo_lists, self._draw_holdout = source.implicit_backgrounds, draw_holdout
        self.background_ids: set[str] = set()
        """The images of the splits read so far that are backgrounds by having no label file."""
        self._members: dict[str, Members] = defaultdict(dict)
        self._list_files: dict[str, Path] = {}
        """The list files that the user has named so far, by split name."""
        self.ignored_split: str | None = None
        """A split name that only some directories have: a lone `train` may be a class."""
        entry_splits = {entry.split for _, entry in entries if entry.labelled}
        entry_splits = entry_splits or {entry.split for _, entry in entries}
        if not self._split_lists and None in entry_splits and len(entry_splits) == 2:
            self.ignored_split = next(filter(None, entry_splits))
        elif not self._split_lists and entry_splits != {None}:
            for id, entry in entries:
                if entry.split:
                    self._members[entry.split][id] = entry

        # VOC's per-class lists, such as cat_train, can be selected but are not shown.
        defined = self._split_lists or self._members
        self._defined_names = sorted(
            name for name in defined if "_" not in name or name.rpartition("_")[2] not in defined
        )
        self.holdout_names: tuple[str, ...] = ()
        """The (training, test) splits that are generated if the dataset defines fewer than two."""
        if len(self._defined_names) < 2:
            prefix = "".join(f"{name}-" for name in self._defined_names)
            self.holdout_names = (f"{prefix}train", f"{prefix}val")
        self.names = (*self._defined_names, *self.holdout_names)

    def resolve_name(self, name: str) -> str:
        """Return the canonical form of a split name, directory, annotation file or list file.

        `A+B` is a union and `A-without-B` a difference.
        """
        if name in self._list_files:
            return name
        known_names = (*self.names, *self._split_lists, ALL_SPLIT)
        if name.lower() in known_names:
            return name.lower()
        if name.isalnum() and (canonical_name := parse_split_name(name)) in known_names:
            return str(canonical_name)
        if any(self._iter_path_members(path := name.rstrip("/"))):
            return f"{path}/" if path.lower() in known_names or parse_split_name(path) else path
        for list_file in filter(Path.is_file, (self._root / name, Path(name).absolute())):
            return self._register_list(list_file, known_names)
        if _DIFFERENCE_OPERATOR in name:
            for operand in name.split(_DIFFERENCE_OPERATOR, 1):
                self.resolve_name(operand)
            return name  # A list file keeps its path, so that a later run can resolve the name.
        if "+" in name:
            return "+".join(map(self.resolve_name, name.split("+")))
        choices = ", ".join((*self.names, ALL_SPLIT))
        raise InputError(
            f"{self._root}: has no split {name!r}; choose one of {choices}, "
            "a labelled directory or a file that lists images"
        )

    def _register_list(self, path: Path, known_names: tuple[str, ...]) -> str:
        """Return the split name of the list file at `path`: its stem, unless that is in use."""
        for name in (path.stem, path.name, str(path)):
            is_alias = name.isalnum() and parse_split_name(name) in known_names
            is_taken = name.lower() in known_names or is_alias or any(self._iter_path_members(name))
            if not is_taken and self._list_files.setdefault(name, path) == path:
                break
        return name

    def get_members(self, name: str) -> Members:
        """Return the entries of the split `name`, by image id."""
        name = self.resolve_name(name)
        if name not in self._members:
            self._members[name] = dict(self._collect_members(name))
        return self._members[name]

    def _collect_members(self, name: str) -> Iterable[Member]:
        if name in self._split_lists or name in self._list_files:
            paths = self._split_lists.get(name) or [self._list_files[name].as_posix()]
            members = [member for path in paths for member in self._iter_listed_members(path)]
            # A split with no label files at all is unlabelled, not all background.
            if self._has_yolo_lists and any(entry.labelled for _, entry in members):
                ids = {id for id, entry in members if not (entry.file or entry.placeholder)}
                self.background_ids |= ids
                return [
                    (id, entry._replace(background=True) if id in ids else entry)
                    for id, entry in members
                ]
            return members
        if name in self.holdout_names:
            test_ids, is_test = self._holdout_ids, name == self.holdout_names[1]
            all_members = self.get_members(ALL_SPLIT).items()
            return [(id, entry) for id, entry in all_members if (id in test_ids) == is_test]
        if name != ALL_SPLIT and (members := list(self._iter_path_members(name.rstrip("/")))):
            return members
        if name == ALL_SPLIT and not self._split_lists:
            return self._entries
        if _DIFFERENCE_OPERATOR in name:
            included, excluded = map(self.get_members, name.split(_DIFFERENCE_OPERATOR, 1))
            return [(id, entry) for id, entry in included.items() if id not in excluded]
        names = self._defined_names if name == ALL_SPLIT else name.split("+")
        return [member for split in names for member in self.get_members(split).items()]

    @cached_property
    def _holdout_ids(self) -> set[str]:
        """The ids of the generated test split. An unlabelled image is assigned by its id's hash."""
        members = self.get_members(ALL_SPLIT)
        labelled = {id: entry for id, entry in members.items() if entry.labelled}
        unlabelled_ids = members.keys() - labelled.keys()
        return self._draw_holdout(labelled) | set(filter(is_held_out, unlabelled_ids))

    def _iter_path_members(self, path: str) -> Iterator[Member]:
        """Yield the members in a directory, or those of an annotation file, that a user named."""
        for id, entry in self._entries if path else ():
            directory = get_directory(entry.path_stem)
            aliases = directory, get_image_group(directory)
            if entry.file == path or any(f"{alias}/".startswith(f"{path}/") for alias in aliases):
                yield id, entry

    def _iter_listed_members(self, path: str) -> Iterator[Member]:
        """Yield the members in a directory, or those in a list file, of `Source.split_lists`."""
        if (self._root / path).is_dir():
            prefix = "" if path == "." else f"{path}/"
            for id, entry in self._entries:
                stem = entry.path_stem
                if stem.startswith(prefix) and not is_outside_root(stem[len(prefix) :]):
                    yield id, entry
            return
        for line_number, line in read_lines(self._root / path).items():
            alias = self._match_line(line, path)
            if alias := alias or self._match_line(_VOC_PRESENCE_FLAG.sub("", line), path):
                yield self._member_by_alias[alias]
            elif not line.startswith("#"):
                advice = "the dataset has no image or annotation with this id; correct or remove it"
                raise make_line_error(self._root / path, line_number, line, advice)

    def _match_line(self, line: str, list_file: str) -> str | None:
        """Return the alias that `line` names. An exact path has priority over a trailing match."""
        aliases = self._member_by_alias
        if self._has_yolo_lists:
            for path in resolve_listed_path(self._root, list_file, line):
                if path in aliases:
                    return path
        return match_image_id(line, aliases) or match_image_id(line.replace("\\", "/"), aliases)

    @cached_property
    def _member_by_alias(self) -> dict[str, Member]:
        """The members by every name that a list may use. Ids override paths, and paths groups."""
        members = {}
        for id, entry in self._entries:
            if "/" in (directory := get_directory(entry.path_stem)):
                members[f"{get_image_group(directory)}/{get_basename(entry.path_stem)}"] = id, entry
        for id, entry in self._entries:
            members[entry.path_stem] = members[entry.image or entry.path_stem] = id, entry
        return members | {id: (id, entry) for id, entry in self._entries}

    def choose_splits(self, train: str | None, test: str | None) -> tuple[str, str | None]:
        """Return `train` and `test` with a default for each None; reject splits that share ids."""
        train = train and self.resolve_name(train)
        if test and test.lower() == "none":
            return train or ALL_SPLIT, None
        requested_test, test = test, test and self.resolve_name(test)
        if test in self._list_files and not train:
            pool = ALL_SPLIT if self.holdout_names else self.choose_splits(None, None)[0]
            is_shared = self.list_shared_ids(pool, str(test))
            train = f"{pool}{_DIFFERENCE_OPERATOR}{requested_test}" if is_shared else pool
        defaults = [self.holdout_names] if self.holdout_names else _DEFAULT_PAIRS
        train_names = (train or "").split("+")
        # A default pair that includes a requested split is tried first.
        for default_train, default_test in sorted(
            defaults, key=lambda pair: pair[0] not in train_names and test != pair[1]
        ):
            pair = (train or default_train, test or default_test)
            if all(name in (*self.names, train, test) and self.get_members(name) for name in pair):
                break
        else:
            raise InputError(
                f"{self._root}: found no training and test split that both hold images among "
                f"{', '.join(self.names)}; name them with --train-split and --test-split, "
                "or pass --test-split none"
            )
        if shared_ids := self.list_shared_ids(*pair):
            raise InputError(
                f"{self._root}: splits {pair[0]} and {pair[1]} share ids ({len(shared_ids)}, such "
                f"as {shared_ids[0]}); remove them from one, choose other splits or pass "
                "--test-split none"
            )
        return pair

    def choose_fold_split(self) -> str:
        """Return the default split to cross-validate: every image outside the split `test`."""
        if self.holdout_names or "test" not in self.names:
            return ALL_SPLIT
        if "trainval" in self.names:
            return "trainval"
        return "+".join(name for name in self.names if name != "test")

    def list_shared_ids(self, first: str, second: str) -> list[str]:
        """Return the sorted ids that are in both splits."""
        return sorted(self.get_members(first).keys() & self.get_members(second).keys())
