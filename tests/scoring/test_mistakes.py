import pytest

from esslocal.scoring.evaluate import PROTOCOL_NAMES, rankings_under
from esslocal.scoring.mistakes import FALSE_POSITIVE_TYPES, diagnose
from tests.scoring.factories import make_annotation, make_random_dataset, make_ranked_detections


def make_box(left, width=10):
    return (left, 0, left + width, 10)


def test_each_error_type_has_the_expected_count_and_cost():
    cats = [("cat", make_box(left)) for left in (0, 20, 40, 52, 80, 100)]
    annotations = [make_annotation("a", *cats, ("dog", make_box(200)))]
    spans = [(0, 10), (20, 3), (40, 22), (0, 10), (200, 10), (300, 10), (80, 10)]
    detections = make_ranked_detections(*(make_box(left, width) for left, width in spans))
    ranking = rankings_under("voc2010", detections, annotations, ["cat"])["cat"]
    diagnosis = diagnose(ranking, "voc2010")

    assert diagnosis.kinds.tolist() == ["", *FALSE_POSITIVE_TYPES, ""]
    assert list(diagnosis.counts.values()) == [1, 1, 1, 1, 1, 2]
    # The sums of the precisions at the true positives, before and after removing one error.
    before, after_removal = 1 + 2 / 7, 1 + 2 / 6
    corrected_aps = [(2 + 3 / 7) / 6, (1 + 2 / 3 + 3 / 7) / 6, *[after_removal / 6] * 3, before / 4]
    assert list(diagnosis.costs.values()) == pytest.approx(
        [ap - before / 6 for ap in corrected_aps]
    )


@pytest.mark.parametrize("protocol", PROTOCOL_NAMES)
def test_every_false_positive_has_a_type_and_corrections_never_lower_ap(protocol):
    annotations, detections = make_random_dataset(2)
    for ranking in rankings_under(protocol, detections, annotations, ["cat", "dog"]).values():
        diagnosis = diagnose(ranking, protocol)
        assert ((diagnosis.kinds != "") == diagnosis.matching.false).all()
        assert all(0 <= cost <= 1 for cost in diagnosis.costs.values())
