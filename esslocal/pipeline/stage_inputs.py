"""What each stage depends on: settings, and data fingerprints such as `the test images`."""

from esslocal import config as configs
from esslocal.detectors.registry import find_family
from esslocal.settings import (
    Config,
    Step,
    Table,
    build_cache_key,
    exclude_settings,
    select_settings,
)

STAGE_NAMES = "extract", "codebook", "train", "localize"
INITIAL_MODEL_KEY = "the initial model"
WARM_START_KEY = "the warm start"
"""The inputs that identify the model of `--init`, and the round that training started from."""
_COMMON_PATTERNS = {
    "extract": ("esslocal", "data.exif", "the training images"),
    "codebook": ("esslocal", "data.exif", "the training *", "the classes"),
}
"""The inputs of the optional stages in every family, to which `Family.stages` adds."""


def collect_stage_inputs(stage: str, config: Config, data_fingerprints: Table) -> Table:
    """Return the settings and `data_fingerprints` that `stage` depends on, by dotted key.

    The result is empty if the family has no work in that stage.
    """
    family = find_family(config.family)
    inputs = build_cache_key(config, Step.REFINE) | data_fingerprints | {"esslocal": family.version}
    if stage not in _COMMON_PATTERNS:
        return exclude_settings(inputs, ["the test *"] if stage == "train" else [])
    if (patterns := family.stages.get(stage)) is None:
        return {}
    return select_settings(inputs, [*_COMMON_PATTERNS[stage], *patterns])


def from_format_1(stage: str, legacy_inputs: Table, backbone_digests: dict[str, str]) -> Table:
    """Convert the inputs that a format-1 work directory recorded for `stage`.

    Format 1 wrote the `backbone_digests`, by model name, into the settings; they are removed.
    """
    for feature in legacy_inputs["features"].values():
        if feature["digest"] == backbone_digests.get(feature["model"]):
            feature["digest"] = ""
    # The first two stages recorded no learner, and read the same settings in both families.
    config = configs.from_table({"family": "pooled"} | legacy_inputs)
    fingerprints = {key: value for key, value in legacy_inputs.items() if key.startswith("the ")}
    return collect_stage_inputs(stage, config, fingerprints) | {"esslocal": 1}


def from_format_2(stage: str, legacy_inputs: Table) -> Table:
    """Convert the inputs that a format-2 work directory recorded for `stage`.

    Its `neural` models stay current: they count as trained with the defaults of later settings.
    """
    if legacy_inputs.get("family") != "neural":
        return legacy_inputs
    defaults = collect_stage_inputs(stage, configs.from_table({"family": "neural"}), {})
    return defaults | legacy_inputs


def normalize_cache_key(key: object) -> object:
    """Remove the settings that no step reads from each whole `Config` in a family's cache `key`."""
    if isinstance(key, Config):
        return configs.with_values({}, build_cache_key(key, Step.REFINE))
    if isinstance(key, tuple | list):
        return [normalize_cache_key(component) for component in key]
    return key
