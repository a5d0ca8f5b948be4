import numpy as np
import pytest
from scipy import stats

from phasejax.analysis import scan


def noise(count):
    return np.random.default_rng(0).normal(size=count)


def test_statistic_is_welchs_at_every_position():
    returns = 1e6 + noise(20_000)
    result = scan(returns, window=10)
    windows = np.lib.stride_tricks.sliding_window_view(returns, 10)
    peer = stats.ttest_ind(windows[10:], windows[:-10], axis=1, equal_var=False).statistic
    assert result.positions.tolist() == list(range(10, 19_991))
    assert result.statistic == pytest.approx(peer, abs=1e-6)


@pytest.mark.parametrize("autocorrelated", [False, True])
def test_locates_a_change_and_its_undoing(autocorrelated):
    returns = noise(20_000)
    returns[7013:12_345] += 2
    result = scan(returns, window=500, autocorrelated=autocorrelated)
    assert result.changes == pytest.approx((7013, 12_345), abs=5)
    assert result.differences == pytest.approx((2, -2), abs=0.25)
    assert not result.warnings


def test_sees_gradual_drift():
    with pytest.warns(UserWarning, match="a trend"):
        result = scan(noise(2000) + np.linspace(0, 3, 2000), window=500)
    assert result.moved
    assert min(result.differences) > 0


def test_no_variance():
    flat = scan([0.1] * 50)
    assert (flat.moved, flat.p_value, flat.location) == (False, 1, None)
    assert scan([0.1] * 63 + [0.3] * 137).changes == (63,)


@pytest.mark.parametrize(("count", "window", "words"), [(1, None, "at least 10"), (50, 26, "at most half")])
def test_too_short(count, window, words):
    with pytest.raises(ValueError, match=words):
        scan(noise(count), window=window)
