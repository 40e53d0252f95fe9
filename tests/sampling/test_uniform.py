import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaybank.sampling import uniform

EDGES = [2**bits + step for bits in (1, 8, 16, 31, 32) for step in (-1, 0, 1)]


def assert_draws_as_numpy(high, size, seed):
    drawn = []
    for draw in (uniform.below, lambda high, size: np.random.randint(0, high, size=size)):
        np.random.seed(seed)
        drawn.append((draw(high, size).tolist(), draw(high, 1).tolist(), np.random.random()))
    assert drawn[0] == drawn[1]


@given(st.sampled_from(EDGES) | st.integers(1, 2**33), st.integers(0, 700), st.integers(0, 99))
def test_gives_numpys_numbers_and_leaves_its_state(high, size, seed):
    assert_draws_as_numpy(high, size, seed)


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.Philox, np.random.SFC64, np.random.MT19937])
def test_follows_a_replaced_global_generator(kind):
    usual = np.random.get_bit_generator()
    uniform.below(5, 5)
    np.random.set_bit_generator(kind(0))
    try:
        assert_draws_as_numpy(1000, 33, seed=1)
    finally:
        np.random.set_bit_generator(usual)
    assert_draws_as_numpy(1000, 33, seed=1)


def test_an_empty_range_is_refused():
    with pytest.raises(ValueError, match="high"):
        uniform.below(0, 3)
