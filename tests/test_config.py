import json
from pathlib import Path

import pytest
from msgspec import structs

from esslocal import config, load_model
from esslocal.formats.model_npz import read_archive
from esslocal.settings import as_table, flatten_table
from esslocal.utils.errors import InputError


def test_paper_has_the_values_of_table_1():
    paper = config.load_config("paper")
    surf = paper.features["surf"]
    assert (surf.clip, surf.threshold, surf.words, surf.per_class) == (0.005, 100, 300, True)
    assert (paper.localizer.C, paper.ranker.C, paper.localizer.prior) == (1000, 1000, 0)
    assert (paper.search.grid_size, paper.search.box_count) == (0, 1)


@pytest.mark.parametrize("name", config.list_config_names())
def test_named_configs_round_trip_through_json(name):
    assert config.from_table(as_table(config.load_config(name))) == config.load_config(name)


@pytest.mark.parametrize(("name", "family"), [("talk", "words"), ("classic", "pooled")])
def test_a_format_1_listing_of_every_setting_is_still_a_config(tmp_path, name, family):
    table = read_archive(Path(__file__).parent / f"stored/format-1/{name}.npz")[0]["config"]
    lines = [
        f"{key} = {json.dumps(value)}"
        for key, value in flatten_table(table).items()
        if value is not None
    ]
    (tmp_path / "all.toml").write_text("\n".join(lines))
    loaded = config.load_config(str(tmp_path / "all.toml"))
    assert (loaded.family, loaded.search.grid_size) == (family, table["search"]["lattice"])


def test_a_file_with_bom_and_crlf_can_be_extended(tmp_path):
    text = 'extends = "paper"\n\n[features]\nsurf = false\n[features.hue]\ndescriptor = "colour"\n'
    (tmp_path / "a.toml").write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "b.toml").write_text('extends = "a.toml"\nseed = 3')
    loaded = config.load_config(
        str(tmp_path / "b.toml"), ["search.method = scan", "localizer.C=1e2"]
    )
    assert (list(loaded.features), loaded.seed) == (["hue"], 3)
    assert (loaded.search.method, loaded.localizer.C) == ("scan", 100)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = = 1", "line 1"),
        ('extends = "a.toml"', "extend itself"),
        ('extends = "classic"\nstructured.levels = 2', "does not use structured.levels"),
        ('extends = "x"', "no config 'x'"),
    ],
)
def test_an_invalid_file_is_rejected_with_the_cause(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        config.load_config(str(tmp_path / "a.toml"))


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("paper", "localizer.c=1", "unknown setting `localizer.c`"),
        ("paper", "localizer.C=-1", "localizer.C"),
        ("paper", "localizer.C=nan", "localizer.C"),
        ("paper", "ranker.min_score=nan", "min_score"),
        ("paper", "features.surf.wrods=1", "wrods"),
        ("paper", "features.sruf.words=10", "descriptor"),
        ("paper", "seed", "KEY=VALUE"),
        ("paper", "features.surf=false", "features"),
        ("paper", "structured.beta=fixed", "structured learner only"),
        ("talk", "search.method=ess", "plain sum"),
        ("paper", "dense.steps=9", "words family does not use dense.steps.*pooled family"),
        ("paper", "refiner.steps=9", "used only with ranker.by = network"),
        ("classic", "localizer.C=1000", "pooled family does not use localizer.C"),
        ("paper", "family=other", "no detector family 'other'"),
        ("paper", "family=pooled", "conflicts with localizer.learner, which selects the words"),
        ("talk", "features.grid.encoding=residuals", "counts words"),
        ("talk", "structured.restriction=chi2 search.lattice=0", "fine grid"),
        ("classic", "ranker.by=image", "ranker.by"),
        ("classic", "ranker.nms_iou_threshold=0.5", "unknown setting"),  # The attribute's name.
        ("classic", "ranker.suppress=2", "in `ranker.suppress`"),
    ],
)
def test_an_invalid_override_is_rejected_with_the_cause(name, overrides, message):
    with pytest.raises(InputError, match=message):
        config.load_config(name, overrides.split())


def test_a_format_1_file_that_extends_talk_keeps_its_method(tmp_path):
    (path := tmp_path / "mine.toml").write_text('extends = "talk"')
    migrated = config.from_table(config.read_table(path, format_1=True))
    stored = load_model(Path(__file__).parent / "stored/format-1/talk.npz").config
    assert (migrated.localizer, migrated.features["grid"].sizes) == (stored.localizer, (16, 28, 48))
    assert (
        structs.replace(migrated.structured, grid_size=stored.structured.grid_size)
        == stored.structured
    )
