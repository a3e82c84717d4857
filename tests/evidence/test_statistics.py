import numpy as np
import pytest
import scipy.stats

from vktrain.evidence.statistics import paired, trajectory


def test_the_statistics_match_scipy():
    random = np.random.default_rng(0)
    a = random.normal(2, 0.3, 200)
    b = a + random.normal(0.01, 0.05, 200)
    pair = paired(a, b)
    assert trajectory(a, b).pearson == pytest.approx(scipy.stats.pearsonr(a, b).statistic)
    assert pair.difference / pair.se == pytest.approx(scipy.stats.ttest_rel(a, b).statistic)
    assert pair.difference / pair.unpaired_se == pytest.approx(scipy.stats.ttest_ind(a, b).statistic)


def test_gaps_are_absolute_and_a_flat_curve_has_no_correlation():
    curves = trajectory([1, 1, 1], [1.5, 0, 1])
    assert (curves.pearson, curves.first_gap, curves.mean_gap, curves.max_gap) == (None, 0.5, 0.5, 1)
    assert paired([1], [3]).se is None
