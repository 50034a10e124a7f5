"""Every component that a config can select works through the five stages and the model file."""

import numpy as np
import pytest

import esslocal
from esslocal.datasets.dataset import open_dataset
from tests.commands import parse_metrics, read_result_files, run_cli, run_pipeline


def make_feature_overrides(descriptor):
    return [
        f"features.more.{override}"
        for override in (f"descriptor={descriptor}", "words=20", "step=12", "sample=1500")
    ]


COMPONENT_CONFIGS = {
    "logistic": ("paper", ["localizer.learner=logistic"]),
    "naive-bayes": ("paper", ["localizer.learner=naive-bayes"]),
    "boosting": (
        "paper",
        ["localizer.learner=boosting", "features.surf.words=60", "search.lattice=24"],
    ),
    "dense": (
        "paper",
        [
            "localizer.learner=dense",
            "localizer.window=3",
            "search.lattice=24",
            "ranker.by=box",
            "dense.steps=150",
        ],
    ),
    "prior": ("paper", ["localizer.prior=0.05"]),
    "several": ("paper", ["search.boxes=3"]),
    "refined": ("paper", ["search.boxes=3", "ranker.by=network", "refiner.steps=100"]),
    "grid": ("paper", ["features.surf.sampling=grid", "features.surf.store=false"]),
    "random": ("paper", ["features.surf.sampling=random", "features.surf.dimensions=20"]),
    "gradients": ("paper", ["features.surf.descriptor=gradients", "data.mirror=true"]),
    "colour": ("paper", make_feature_overrides("colour")),
    "texture": ("paper", make_feature_overrides("texture")),
    "talk": ("talk", []),
    "fixed": ("talk", ["structured.beta=fixed"]),
    "absent": ("talk", ["structured.beta=absent"]),
    "two boxes": ("talk", ["structured.levels=1", "search.boxes=2"]),
    "chi2": ("talk", ["structured.restriction=chi2", "search.lattice=10", "structured.lattice=8"]),
    "classic": ("classic", []),
}


@pytest.mark.parametrize("name", COMPONENT_CONFIGS)
def test_component_beats_the_central_box_baseline(drawn, tmp_path, name):
    config, settings = COMPONENT_CONFIGS[name]
    metrics = parse_metrics(run_pipeline(drawn, tmp_path, *settings, config=config))
    assert metrics["mean"]["ap"] > metrics["baseline"]["mean"]["ap"] + 0.1

    model, annotation = (
        esslocal.load_model(tmp_path / "model.npz"),
        open_dataset(drawn).read("val")[0],
    )
    detections = model.localize(annotation.image, -np.inf)
    lines = [
        line.split()
        for text in read_result_files(tmp_path).values()
        for line in text.decode().splitlines()
    ]
    expected_scores = sorted(
        (float(line[1]) for line in lines if line[0] == annotation.id), reverse=True
    )
    assert detections.scores == pytest.approx(expected_scores, rel=1e-4, abs=1e-6)
    assert model.evidence(annotation.image, detections.labels[0]).weights.max() > 0
    assert not len(model.localize(np.zeros((60, 60)), -np.inf))
    assert not len(model.evidence(np.zeros((60, 60)), model.classes[0]).x)


@pytest.mark.parametrize("method", ["ess", "scan"])
def test_every_search_method_writes_the_same_results(finished, work, method):
    result = run_cli("localize", "--work", work, "--set", f"search.method={method}")
    assert "localize: running" in result.stderr
    assert read_result_files(work) == read_result_files(finished)


def test_real_images(shared, tmp_path):
    options = "--classes", "bicycle,BUS,cat"
    metrics = parse_metrics(
        run_pipeline(
            shared / "voc2007-mini",
            tmp_path,
            "features.surf.words=200",
            "features.surf.sample=8000",
            extra=options,
        )
    )
    assert (metrics["protocol"], list(metrics["classes"])) == ("voc2007", ["bicycle", "bus", "cat"])
    assert metrics["mean"]["ap"] > 0.08
