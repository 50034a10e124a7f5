from dataclasses import replace

import numpy as np
import pytest

from esslocal.boxes import Detections
from esslocal.scoring.bootstrap import interval, resampled_ap
from esslocal.scoring.evaluate import evaluate, rankings_under
from tests.scoring.factories import make_random_dataset


@pytest.mark.parametrize("protocol", ["voc2007", "voc2010", "coco"])
def test_resample_equals_evaluating_copies_of_the_sampled_images(protocol):
    annotations, detections = make_random_dataset(0)
    detections = replace(detections, scores=np.random.default_rng(1).random(len(detections)))
    sampled = [annotations[index] for index in np.random.default_rng(5).integers(25, size=25)]
    copies = [replace(annotation, id=str(index)) for index, annotation in enumerate(sampled)]
    copied_detections = Detections.concatenate(
        detections.select(detections.images == annotation.id).with_image_id(str(index))
        for index, annotation in enumerate(sampled)
    )
    expected = evaluate(copied_detections, copies, ["cat", "dog", "emu"], protocol)

    rankings = rankings_under(protocol, detections, annotations, ["cat", "dog", "emu"])
    np.testing.assert_allclose(
        resampled_ap(rankings, 25, protocol, rounds=1, seed=5)[0],
        np.array([metrics.ap for metrics in (*expected.classes.values(), expected.mean)], float),
    )


def test_interval_skips_nan_resamples():
    assert interval(np.append(np.linspace(0, 1, 41), np.nan)) == pytest.approx((0.025, 0.975))
    assert interval(np.array([np.nan])) is None
