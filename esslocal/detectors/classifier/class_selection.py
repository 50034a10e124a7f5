"""The classes to localize, each as a name and a group of the classifier's outputs."""

import difflib
import numbers
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from esslocal.utils.errors import InputError

Output = str | int
"""One output of a classifier: its label, a synonym in its label, or its index."""
ClassSelection = Output | Iterable[Output] | Mapping[str, Output | Iterable[Output]] | None
_MAX_SUGGESTIONS = 6


def make_default_labels(output_count: int) -> list[str]:
    """Label the outputs of a classifier that has no labels: `object`, or their indices."""
    return ["object"] if output_count == 1 else list(map(str, range(output_count)))


def select_classes(
    classes: ClassSelection, labels: Sequence[str], has_own_labels: bool = True
) -> dict[str, list[int]]:
    """Map each class name to the indices of its outputs.

    Parameters
    ----------
    classes
        None for all outputs; a mapping from class names to outputs; or a list. A list selects
        outputs, unless it has a name for every output and none is the classifier's own label.
    labels
        Each output's label, with any synonyms separated by commas.
    has_own_labels
        Whether `labels` come from the classifier, as opposed to being defaults.
    """
    if classes is None:
        return {name: [index] for index, name in enumerate(_make_unique_names(labels))}
    index = _LabelIndex(labels)
    if isinstance(classes, Mapping):
        names, groups = list(classes), [_as_list(outputs) for outputs in classes.values()]
    else:
        names = _as_list(classes)
        is_renaming = (
            len(names) == len(labels)
            and all(isinstance(name, str) for name in names)
            and not (has_own_labels and any(map(index.find_outputs, names)))
        )
        groups = [[position if is_renaming else name] for position, name in enumerate(names)]
    if not (groups and all(groups)):
        raise InputError(f"classes must select at least one output per class; got {classes!r}")
    outputs = [sorted(set(map(index.resolve_output, group))) for group in groups]
    names = [
        name if isinstance(name, str) else index.names[group[0]]
        for name, group in zip(names, outputs, strict=True)
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        if len(names) != len(labels):
            raise InputError(f"classes must be distinct, but {repeated[0]!r} is repeated")
        names = _make_unique_names(names)
    return dict(zip(names, outputs, strict=True))


def _as_list(outputs: Output | Iterable[Output]) -> list[Output]:
    return (
        list(outputs)
        if isinstance(outputs, Iterable) and not isinstance(outputs, str)
        else [outputs]
    )


def _normalize_label(label: str) -> str:
    return " ".join(label.replace("_", " ").casefold().split())


def _make_unique_names(labels: Sequence[str]) -> list[str]:
    """Return each label's first synonym, followed by its index if another label shares that."""
    names = [label.partition(",")[0].strip() for label in labels]
    counts = Counter(map(_normalize_label, names))
    return [
        name if counts[_normalize_label(name)] == 1 else f"{name} ({index})"
        for index, name in enumerate(names)
    ]


class _LabelIndex:
    """Finds an output by its unique name, or else by its label or a synonym, ignoring case."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.names = _make_unique_names(labels)
        self.outputs_by_key = defaultdict(list)
        for index, label in enumerate(labels):
            for key in {_normalize_label(text) for text in (label, *label.split(","))}:
                self.outputs_by_key[key].append(index)
        for index, name in enumerate(self.names):
            self.outputs_by_key[_normalize_label(name)] = [index]

    def find_outputs(self, output: Output) -> list[int]:
        """Return the indices of the outputs that the label `output` may mean."""
        return self.outputs_by_key.get(_normalize_label(str(output)), [])

    def resolve_output(self, output: Output) -> int:
        """Return the index of `output`, or raise an `InputError` that lists similar labels."""
        matches = [] if isinstance(output, numbers.Integral) else self.find_outputs(output)
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = ", ".join(self.names[index] for index in matches)
            raise InputError(f"the class {output!r} is ambiguous; choose from {choices}")
        if str(output).isdecimal() and int(output) < len(self.names):
            return int(output)
        key = _normalize_label(str(output))
        synonyms = [label for label in self.outputs_by_key if "," not in label]
        similar = [label for label in synonyms if f" {key} " in f" {label} "]
        similar = similar or difflib.get_close_matches(key, synonyms)
        suggestions = similar or self.names
        raise InputError(
            f"the classifier has no class {output!r}; give an index below {len(self.names)}, or a "
            f"label such as {', '.join(map(repr, suggestions[:_MAX_SUGGESTIONS]))}"
        )
