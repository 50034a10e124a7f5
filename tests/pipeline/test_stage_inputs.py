"""Changing a setting must invalidate the first stage that reads it, and every later stage."""

from fnmatch import fnmatchcase
from typing import Annotated

import msgspec
import pytest

from esslocal import config
from esslocal.detectors.registry import BUILT_IN_FAMILIES
from esslocal.features.settings import FeatureConfig
from esslocal.pipeline.stage_inputs import STAGE_NAMES, collect_stage_inputs, normalize_cache_key
from esslocal.settings import (
    Config,
    Section,
    Step,
    as_table,
    build_cache_key,
    flatten_table,
    list_setting_patterns,
)

CONFIG_BY_FAMILY = {"words": "talk", "pooled": "classic", "neural": "deep", "weak": "weak"}
SELECTION_KEYS = "data.empty_images", "data.complete_classes"

# The expectations are written out here, independently of the annotations that they test.
DESCRIPTOR_PATTERNS = ["data.longest", "data.enlarge"] + [
    f"features.*.{key}"
    for key in "descriptor sampling clip threshold step sizes model revision digest store".split()  # noqa: SIM905
]
REFINER_PATTERNS = ["refiner.*", "features.*.cells"] + [
    f"ranker.{key}" for key in ("margin", "passes", "members", "suppress")
]
CLASSICAL_PATTERNS_BY_STAGE = {
    "extract": [*DESCRIPTOR_PATTERNS, "data.exif", "data.mirror"],
    "codebook": ["seed", "data.min_examples", "data.drafts"]
    + [f"features.*.{key}" for key in ("encoding", "words", "per_class", "sample", "dimensions")],
}
NEURAL_PATTERNS_BY_STAGE = {"extract": ["data.exif", "data.longest", "scale.*"]}
PATTERNS_BY_FAMILY = {
    "neural": NEURAL_PATTERNS_BY_STAGE,
    "weak": {"extract": ["data.exif", "features.*"]},
}


def has_match(key, patterns):
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def list_keys(settings):
    """List every dotted key but `family`, which selects the settings type."""
    return [key for key in flatten_table(as_table(settings)) if key != "family"]


def change_setting(settings, key):
    """Copy `settings` with a sentinel under `key`, bypassing the validation of combinations."""
    if not key:
        return "changed"
    head, _, tail = key.partition(".")
    if isinstance(settings, dict):
        return settings | {head: change_setting(settings[head], tail)}
    name = settings.__struct_fields__[settings.__struct_encode_fields__.index(head)]
    changed = settings.__copy__()
    msgspec.structs.force_setattr(changed, name, change_setting(getattr(settings, name), tail))
    return changed


def list_expected_stale_stages(family, key):
    if key in SELECTION_KEYS:
        return []
    patterns = PATTERNS_BY_FAMILY.get(family, CLASSICAL_PATTERNS_BY_STAGE)
    stages = [*patterns, "train", "localize"]
    first_stage = next((stage for stage in patterns if has_match(key, patterns[stage])), "train")
    return stages[stages.index(first_stage) :]


@pytest.mark.parametrize("family", sorted(BUILT_IN_FAMILIES.keys() - {"classifier"}))
def test_each_setting_invalidates_the_expected_stages(family):
    settings = config.load_config(CONFIG_BY_FAMILY[family])
    inputs = {stage: collect_stage_inputs(stage, settings, {}) for stage in STAGE_NAMES}
    for key in list_keys(settings):
        changed = change_setting(settings, key)
        stale_stages = [
            stage
            for stage in STAGE_NAMES
            if collect_stage_inputs(stage, changed, {}) != inputs[stage]
        ]
        assert stale_stages == list_expected_stale_stages(family, key), key


@pytest.mark.parametrize("name", ["talk", "classic"])
def test_cache_keys_omit_the_settings_of_later_steps(name):
    settings = config.load_config(name)
    keys = set(list_keys(settings)) - set(SELECTION_KEYS)
    proposal_keys = "search.boxes", "search.thresholds", "search.tiles", "search.candidates"
    search_patterns = [*REFINER_PATTERNS, *proposal_keys, "search.method", "ranker.*"]
    expected_by_step = {
        Step.TRAIN: {key for key in keys if not has_match(key, search_patterns)},
        Step.SEARCH: {key for key in keys if not has_match(key, REFINER_PATTERNS)},
        Step.REFINE: keys,
    }
    for step, expected in expected_by_step.items():
        assert set(build_cache_key(settings, step)) == expected | {"family"}, step.name
    descriptor_keys = {key for key in keys if has_match(key, DESCRIPTOR_PATTERNS)}
    assert set(build_cache_key(settings, Step.FEATURES)) == descriptor_keys


def test_unmarked_setting_belongs_to_the_step_of_its_section_or_the_first():
    class Feature(FeatureConfig, frozen=True):
        gamma: float = msgspec.field(default=1.0, name="new")

    class Optimizer(Section, frozen=True):
        momentum: float = 0.9
        seed_count: Annotated[int, Step.CODEBOOK] = 1

    class Extended(Config, frozen=True, kw_only=True):
        features: dict[str, Feature]
        optimizer: Annotated[Optimizer | None, Step.TRAIN] = Optimizer()

    settings = Extended(family="other", features={"hog": Feature("orientations")})
    assert "features.hog.new" in build_cache_key(settings, Step.FEATURES)
    assert "features.*.new" in list_setting_patterns(Extended, Step.EXTRACT)
    codebook_key = build_cache_key(settings, Step.CODEBOOK)
    assert "optimizer.seed_count" in codebook_key
    assert "optimizer.momentum" not in codebook_key
    assert "optimizer.momentum" in build_cache_key(settings, Step.TRAIN)


@pytest.mark.parametrize("key", SELECTION_KEYS)
def test_selection_setting_is_removed_from_a_whole_config_key(key):
    settings = config.load_config("paper")
    expected = as_table(settings)
    del expected["data"]["empty_images"], expected["data"]["complete_classes"]
    assert normalize_cache_key((change_setting(settings, key), 3)) == [expected, 3]
