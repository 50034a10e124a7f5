import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from esslocal.report.comparison import Comparison
from esslocal.report.scored_run import score_image_level_run, score_run
from esslocal.scoring.classification import score_classification
from esslocal.utils.errors import InputError
from tests.scoring.factories import make_random_dataset

ANNOTATIONS, DETECTIONS = make_random_dataset(0, image_count=8)
SPECIAL_TEXT = "=a_b $x^$ 50%\n\\input{y}"


def make_run(name, seed, annotations=ANNOTATIONS, **settings):
    scores = np.random.default_rng([seed, len(str(settings))]).random(len(DETECTIONS))
    detections = replace(DETECTIONS, scores=scores)
    run = score_run(name, f"{name}/{seed}", detections, annotations, ["cat", "dog"], "voc2010")
    run.set_settings({"family": "words", "seed": seed, "svm": settings})
    return run


def test_runs_that_differ_only_in_seed_are_one_row():
    runs = [make_run(f"low-seed{seed}", seed, C=1e-5) for seed in range(3)]
    comparison = Comparison([*runs, make_run("high", 0, C=10.0), runs[0]])
    low, high = json.loads(comparison.to_text("json"))
    aps = [run.evaluation.mean.ap for run in runs]
    assert (low["name"], low["settings"], low["run_count"]) == ("low", {"svm.C": 1e-5}, 3)
    assert (low["mean_ap"], low["std_ap"]) == pytest.approx((np.mean(aps), np.std(aps, ddof=1)))
    assert (high["std_ap"], low["difference"]) == (None, None)
    assert high["difference"]["ap"] == pytest.approx(high["mean_ap"] - low["mean_ap"])
    assert "counts once" in comparison.warnings[0]
    assert comparison.to_text().splitlines()[1].split()[:3] == ["low", "1e-05", "3"]


def test_runs_on_other_images_are_neither_merged_nor_subtracted():
    comparison = Comparison([make_run("a", 0), make_run("b", 1, ANNOTATIONS[:6])])
    assert [method.difference for method in comparison.methods] == [None, None]
    assert comparison.best.name == "a"
    assert "% Warning: b differs from a" in comparison.to_text("latex")


def test_image_level_ap_equals_that_of_the_classification_task():
    annotations, detections = make_random_dataset(1)
    arguments = detections, annotations, ["cat", "dog", "emu"]
    run, expected = score_image_level_run("a", "a", *arguments), score_classification(*arguments)
    for label, metrics in expected.classes.items():
        assert run.get_class_ap(label) == pytest.approx(metrics.ap)


def test_a_config_column_replaces_many_differing_settings():
    runs = [make_run("a", 0, C=1), make_run("a", 0, C=20)]
    runs.append(make_run("b", 0, **dict.fromkeys("stuvwxyz", 1)))
    for run in runs:
        run.config_name = run.name
    comparison = Comparison(runs)
    assert comparison.list_setting_columns() == ["config", "svm.C"]
    assert [method.name for method in comparison.methods] == ["a: svm.C=1", "a: svm.C=20", "b"]
    assert "8 settings not shown" in comparison.to_text()
    assert "svm.z" in comparison.to_text("csv")


def test_user_text_stays_text_and_a_plot_replaces_only_a_plot(tmp_path):
    comparison = Comparison([make_run(SPECIAL_TEXT, 0, C=1), make_run("_b", 0, C=SPECIAL_TEXT)])
    comparison.chosen = comparison.methods[0]
    rows = list(csv.DictReader(comparison.to_text("csv").splitlines(keepends=True)))
    assert rows[0]["name"] == rows[1]["svm.C"] == f"'{SPECIAL_TEXT}"
    lines = comparison.to_text("latex", per_class=True).splitlines()
    assert all(line.startswith("%") for line in lines if "\\input" in line)

    comparison.save_plot(path := tmp_path / "curves.svg")
    assert "$x^$" in path.read_text()
    assert "_b (AP" in path.read_text()
    path.write_text("mine")
    with pytest.raises(InputError, match="--force"):
        comparison.save_plot(path)
