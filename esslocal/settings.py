"""The settings that every family has, the types that families build on, and cache keys.

The docstring under a setting is its entry in `docs/settings.md`. A settings type rejects an
invalid combination by raising a `ValueError` with the reason in `__post_init__`.
"""

import enum
import functools
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import Meta

Table = dict[str, Any]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Weight = Annotated[float, Meta(ge=0, le=100)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Few = Annotated[int, Meta(ge=1, le=16)]
"""A count from 1 to 16. Families in other packages import it by this name."""
Count = Annotated[int, Meta(ge=1, le=10**6)]
Length = Annotated[int, Meta(ge=1, le=4096)]
Score = Annotated[float, Meta(ge=-1e300, le=1e300)]
EmptyImages = Literal["auto", "background", "unlabelled"]


class Step(enum.IntEnum):
    """The cached steps of training, in order. Each depends on all the earlier ones.

    `Annotated[T, Step.TRAIN]` names the first step that reads a setting. A field without such an
    annotation has that of its section, or else `FEATURES`, which invalidates every step.
    """

    FEATURES = enum.auto()
    """Computing the features of one image."""
    EXTRACT = enum.auto()
    """Decoding and flipping the images. A per-image cache entry records these itself."""
    CODEBOOK = enum.auto()
    TRAIN = enum.auto()
    SEARCH = enum.auto()
    """Searching for boxes and scoring them."""
    REFINE = enum.auto()
    NONE = enum.auto()
    """The setting only selects images or classes, whose fingerprints are in the keys already."""


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of a config file."""


class Data(Section, frozen=True):
    """The `data` section. A family may subclass it to add settings."""

    min_examples: Annotated[Count, Step.CODEBOOK] = 2
    """Classes with fewer training objects than this are excluded."""
    exif: Annotated[Literal["auto", "upright", "stored"], Step.EXTRACT] = "auto"
    """Whether the boxes refer to the image after its EXIF orientation is applied (`upright`) or
    before (`stored`)."""
    drafts: Annotated[bool, Step.CODEBOOK] = False
    """Whether to train on the drafts (pre-annotations) of `prelabel` that nobody has corrected."""
    empty_images: Annotated[EmptyImages, Step.NONE] = "auto"
    """Whether an image without boxes is `background` or `unlabelled`. `auto` depends on the
    dataset's format."""
    complete_classes: Annotated[str, Step.NONE] = ""
    """The classes that are labelled wherever they occur, separated by commas, or `*` for all."""


class Config(Section, frozen=True, kw_only=True):
    """The base class of each family's settings."""

    family: Annotated[str, Step.TRAIN]
    """The kind of detector, which determines the other settings."""
    seed: Annotated[int, Meta(ge=0), Step.CODEBOOK] = 0
    """The seed of all random number generators."""
    data: Data = Data()


def as_table(settings: object) -> Any:
    """Convert settings to the dictionaries and lists that their JSON decodes to."""
    return msgspec.json.decode(msgspec.json.encode(settings))


def flatten_table(table: Table, prefix: str = "") -> Table:
    """Map the dotted key of each setting in a nested `table` to its value."""
    flat: Table = {}
    for key, value in table.items():
        is_nested = isinstance(value, dict)
        flat |= flatten_table(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
    return flat


def select_settings(settings: object, patterns: Iterable[str]) -> Table:
    """Return the settings, by dotted key, that match a glob pattern such as `features.*.step`."""
    flat = flatten_table(as_table(settings))
    keys = {key for pattern in patterns for key in flat if fnmatchcase(key, pattern)}
    return {key: value for key, value in flat.items() if key in keys}


def exclude_settings(settings: object, patterns: Iterable[str]) -> Table:
    """Return the settings, by dotted key, that match none of the glob `patterns`."""
    excluded = select_settings(settings, patterns)
    flat = flatten_table(as_table(settings))
    return {key: value for key, value in flat.items() if key not in excluded}


@functools.cache
def list_setting_patterns(
    settings_type: type[Config], last_step: Step, first_step: Step = Step.FEATURES
) -> tuple[str, ...]:
    """List glob patterns of the settings first read from `first_step` to `last_step`, inclusive."""
    steps = dict(_iter_first_steps(settings_type, (), Step.FEATURES))
    return tuple(pattern for pattern, step in steps.items() if first_step <= step <= last_step)


def build_cache_key(config: Config, step: Step, excluded: Iterable[str] = ()) -> Table:
    """Return the settings that `step` depends on, by dotted key, less the `excluded` patterns."""
    later_patterns = list_setting_patterns(type(config), Step.NONE, Step(step + 1))
    return exclude_settings(config, [*later_patterns, *excluded])


def _iter_first_steps(
    annotation: Any, path: tuple[str, ...], step: Step
) -> Iterator[tuple[str, Step]]:
    """Yield the pattern and first step of each setting under `path`. `step` is the default."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        marked_steps = [argument for argument in arguments[1:] if isinstance(argument, Step)]
        yield from _iter_first_steps(arguments[0], path, [step, *marked_steps][-1])
    elif origin is Union:
        for member in arguments:
            yield from _iter_first_steps(member, path, step)
    elif origin is dict:
        yield from _iter_first_steps(arguments[1], (*path, "*"), step)
    elif isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        for field in msgspec.structs.fields(annotation):
            yield from _iter_first_steps(field.type, (*path, field.encode_name), step)
    else:
        yield ".".join(path), step
