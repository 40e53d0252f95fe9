"""The rule of the rate limit, and the bad input that is refused before Ray starts."""

import pytest
import ray
from hypothesis import given
from hypothesis import strategies as st

from replaybank.adapters.ray import SharedBank
from replaybank.adapters.ray.shared.rate_limit import RateLimit
from tests.adapters.ray.sharing import codes, new_bank, play

RATIOS = st.sampled_from([0.25, 0.5, 1, 1.5, 8, 32])


@given(RATIOS, st.integers(1, 50), st.integers(0, 40), st.lists(st.booleans(), min_size=200, max_size=200))
def test_one_item_at_a_time_it_is_reverbs_rule(ratio, min_size, extra, turns):
    tolerance = max(ratio, 1) + extra
    limit = RateLimit.checked(ratio, min_size, tolerance)
    inserted = 0
    sampled = 0
    for inserts in turns:
        lead = (inserted - min_size) * ratio - sampled
        may_insert = inserted < min_size or lead + ratio <= tolerance
        may_sample = inserted >= min_size and lead - 1 >= -tolerance
        assert (limit.room(inserted, sampled) > 0) == may_insert
        assert limit.may_sample(inserted, sampled, 1) == may_sample
        inserted += inserts and may_insert
        sampled += not inserts and may_sample


@given(
    RATIOS,
    st.integers(1, 5000),
    st.sampled_from([None, 32, 1000]),
    st.integers(1, 5000),
    st.integers(1, 5000),
)
def test_no_chunk_or_batch_deadlocks_and_the_ratio_holds(ratio, min_size, tolerance, chunk, batch):
    limit = RateLimit.checked(ratio, min_size, tolerance)
    inserted = 0
    sampled = 0
    for _ in range(300):
        if limit.may_sample(inserted, sampled, batch):
            sampled += batch
        else:
            assert limit.room(inserted, sampled) > 0
            inserted += chunk
        if sampled:
            assert -batch <= (inserted - min_size) * ratio - sampled + limit.tolerance
            assert (inserted - min_size) * ratio - sampled <= limit.tolerance + chunk * ratio


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples_per_insert": 8, "tolerance": 7}, "would deadlock.*at least 8"),
        ({"samples_per_insert": 0.1, "tolerance": 0.5}, "would deadlock.*at least 1"),
        ({"samples_per_insert": 8, "tolerance": float("nan")}, "finite"),
        ({"samples_per_insert": 0}, "above 0"),
        ({"samples_per_insert": "8"}, "must be a number"),
        ({"tolerance": 100}, "without samples_per_insert"),
        ({"n_shards": 0}, "n_shards"),
        ({"min_size": 0}, "min_size"),
        ({"n_shards": 2, "min_size": 1001}, "1,000 transitions, so none could reach"),
        ({"patience": -1}, "patience"),
        ({"address": ""}, "address"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        SharedBank(new_bank(), **options)
    assert not ray.is_initialized()


def test_a_bank_that_is_no_template_is_refused_and_left_as_it_was(tmp_path):
    bank = new_bank()
    play(bank, codes(0, 3))
    with pytest.raises(ValueError, match=r"must be empty.*3 transitions"):
        SharedBank(bank)
    assert len(bank) == 3
    with pytest.raises(TypeError, match="not a View"):
        SharedBank(bank.view(ids=bank.ids))
    with new_bank(directory=tmp_path / "bank") as on_disk, pytest.raises(ValueError, match="directory"):
        SharedBank(on_disk)
