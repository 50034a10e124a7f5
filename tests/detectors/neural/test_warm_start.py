"""Starting the network from a trained model."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import esslocal
from esslocal.samples import Sample
from tests.commands import run_pipeline

torch = pytest.importorskip("torch", reason="needs the deep extra")

from esslocal.detectors.interface import WarmStart  # noqa: E402
from esslocal.detectors.neural import training, validation  # noqa: E402
from esslocal.detectors.neural.recipe import Recipe, choose_step_fraction  # noqa: E402
from esslocal.detectors.neural.warm_start import InitialModel  # noqa: E402
from tests.detectors.neural.test_training import patch_loss, raise_interruption  # noqa: E402

SHORT_TRAINING = "training.steps=3", "data.longest=64"


def run_round(dataset, work, image_count, *settings, extra=(), status=0):
    """Train on the first `image_count` images, without scoring."""
    split = work.parent / "labelled.txt"
    split.write_text("".join(f"{index:06d}\n" for index in range(image_count)))
    extra = "--train-split", split, "--test-split", "none", *extra
    return run_pipeline(
        dataset, work, *SHORT_TRAINING, *settings, config="fast", extra=extra, status=status
    )


@pytest.fixture(scope="module")
def first_round(drawn, tmp_path_factory):
    """The work directory of a round on six images and two classes. Any network is accepted."""
    work = tmp_path_factory.mktemp("first-round") / "work"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(training.Trainer, "_can_detect_objects", lambda *_: True)
        monkeypatch.setattr(training, "_CHECKPOINT_INTERVAL_SECONDS", 0)
        run_round(drawn, work, 6, extra=["--classes=dice,target"])
        yield work


def test_an_interrupted_round_resumes_to_the_same_model(drawn, first_round, tmp_path, monkeypatch):
    whole, resumed = (shutil.copytree(first_round, tmp_path / name) for name in ("a", "b"))
    stderr = run_round(drawn, whole, 12, extra=["--classes="]).stderr
    assert "starting from the previous weights" in stderr
    patch_loss(monkeypatch, [2], raise_interruption)
    run_round(drawn, resumed, 12, extra=["--classes="], status=1)
    assert "resuming at step 2" in run_round(drawn, resumed, 12, extra=["--classes="]).stderr
    assert (whole / "model.npz").read_bytes() == (resumed / "model.npz").read_bytes()
    before, after = (esslocal.load_model(work / "model.npz") for work in (first_round, whole))
    assert after.classes == ["board", "dice", "target"]
    assert after.detector.metadata.resize_config == before.detector.metadata.resize_config


def test_known_classes_keep_their_outputs_at_their_new_indices(first_round):
    detector = esslocal.load_model(first_round / "model.npz", "cpu").detector
    initial = InitialModel(WarmStart(detector, "", np.ones(6, bool)), ["Target", "board", "dice"])
    metadata = detector.metadata
    recipe = Recipe(
        metadata.resize_config, metadata.head_config, 64, 2, 1, True, 0, 3, False, False, 0
    )
    networks = detector.engine.network, initial.build_network(recipe, detector.config, 3)
    generator, outputs = torch.Generator().manual_seed(0), []
    images = torch.randint(256, (1, 112, 112, 3), generator=generator, dtype=torch.uint8)
    for network in networks:
        network.eval().use_bfloat16 = False
        features = network.run_transformer(images)
        dense, maps = network.run_dense_head(network.convnet(images), features)
        logits = dense.logits[0].T, maps.class_logits[0], maps.presence_logits[0]
        outputs.append([*logits, network.roi_head.classifier.weight])
    for expected, actual in zip(*outputs, strict=True):
        assert torch.allclose(actual[[2, 0]], expected, atol=1e-4)
    slope, offset, dice, target = metadata.calibration_parameters
    assert initial.get_calibration_prior() == pytest.approx([slope, offset, target, 0, dice])


def test_another_architecture_or_an_unrecorded_model_is_rejected(drawn, first_round, tmp_path):
    path, work = first_round / "model.npz", tmp_path / "work"
    result = run_round(drawn, work, 6, "ranker.head=wide", extra=["--init", path], status=1)
    assert "it has ranker.head='slim', and this run has 'wide'" in result.stderr
    replace(esslocal.load_model(path), lineage=b"").save(path := tmp_path / "old.npz")
    assert "earlier release" in run_round(drawn, work, 6, extra=["--init", path], status=1).stderr


def test_validation_uses_no_seen_image_nor_a_duplicate_of_one():
    samples = [
        Sample("", np.empty(0), "", (9, 9), labels=np.zeros(1, int), duplicate_group_id=index % 39)
        for index in range(40)
    ]
    for seed in range(10):
        rng = np.random.default_rng(seed)
        is_validation = validation.split_validation(samples, rng, np.arange(40) < 30)
        assert is_validation.sum() == is_validation[30:39].sum() == 3


def test_the_step_count_grows_with_what_is_new():
    arguments = (1, False), (1, True), (0.25, False), (0, False)
    assert [choose_step_fraction(*values) for values in arguments] == [0.25, 0.5, 0.75, 1]
