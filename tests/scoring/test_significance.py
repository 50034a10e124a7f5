import numpy as np
import pytest
from scipy import stats

from esslocal.scoring.curves import interpolate_precision
from esslocal.scoring.significance import MeanApSamples, compute_ap_interval, compute_difference

LARGE_OBJECT_COUNT = 1e9


def make_samples(aps, resample_offsets=(0, 0)):
    return MeanApSamples(np.array(aps), np.add.outer(aps, resample_offsets))


@pytest.mark.parametrize("run_counts", [(1, 3), (2, 2), (3, 3), (2, 10)])
def test_equal_methods_differ_in_at_most_5_percent_of_trials(run_counts):
    """With no variance over images, only the seed margin protects the test: the worst case."""
    rng, trial_count = np.random.default_rng(0), 1000
    significant_count = sum(
        compute_difference(
            *(make_samples(rng.normal(0.5, 0.02, count)) for count in run_counts),
            LARGE_OBJECT_COUNT,
        ).is_significant
        for _ in range(trial_count)
    )
    assert 0 < significant_count <= stats.binom.ppf(0.99, trial_count, 0.05)


def test_the_seed_margin_is_the_wider_t_interval():
    first, second = [0.5, 0.6, 0.72], [0.3, 0.31, 0.29, 0.32]
    difference = compute_difference(make_samples(first), make_samples(second), LARGE_OBJECT_COUNT)
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert difference.interval == pytest.approx(tuple(expected))


def test_image_variance_widens_the_interval_and_single_runs_get_no_verdict():
    reference, offsets = make_samples([0.3, 0.3], np.zeros(41)), np.linspace(-0.2, 0.2, 41)
    stable, unstable = (make_samples([0.4, 0.4], scale * offsets) for scale in (0.1, 1))
    assert compute_difference(stable, reference, LARGE_OBJECT_COUNT).is_significant
    difference = compute_difference(unstable, reference, LARGE_OBJECT_COUNT)
    assert difference.interval == pytest.approx((-0.09, 0.29))
    assert difference.is_significant is False
    single = compute_difference(make_samples([0.9]), make_samples([0.1]), LARGE_OBJECT_COUNT)
    assert single.is_significant is None


@pytest.mark.parametrize("hit_count", [0, 3])
def test_a_degenerate_bootstrap_gives_the_clopper_pearson_interval(hit_count):
    ap, expected = hit_count / 3, stats.binomtest(hit_count, 3).proportion_ci()
    assert compute_ap_interval(ap, np.full(9, ap), 3) == pytest.approx(tuple(expected))


def test_interpolated_precision_is_the_maximum_at_any_higher_recall():
    is_true, levels = np.random.default_rng(0).random(40) < 0.4, np.linspace(0, 1, 21)
    recall, precision = is_true.cumsum() / 25, is_true.cumsum() / np.arange(1, 41)
    expected = [precision[recall >= level].max(initial=0) for level in levels]
    np.testing.assert_allclose(interpolate_precision(is_true, ~is_true, 25, levels), expected)
