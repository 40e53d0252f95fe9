"""Episodes that are incomplete, and what Minari reads back in another form than it was given."""

from functools import partial

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from replaybank import CompressedDictReplayBuffer, CompressedReplayBuffer
from replaybank.adapters.minari import export_dataset, fill_buffer, import_dataset
from replaybank.adapters.minari.datasets import row
from replaybank.adapters.minari.episodes import field
from tests.adapters.minari.test_banks import SPACES, TWO, VECTOR, random_bank, theirs
from tests.algorithms.filling import assert_same_samples, empty, play
from tests.algorithms.pixels import chase
from tests.play import assert_same

pytestmark = pytest.mark.filterwarnings(r"ignore:`?\w+`? is (set to )?None")

THREE = np.zeros((3, 3), np.float32)
TWO_STEPS = {
    "actions": [0, 1],
    "rewards": [1.0, 1.0],
    "terminations": [False] * 2,
    "truncations": [False] * 2,
}


@pytest.fixture(params=["hdf5", "arrow", "parquet"])
def written(request):
    if request.param != "hdf5":
        pytest.importorskip("pyarrow")
    return partial(theirs, data_format=request.param)


def assert_refused(dataset, message):
    with pytest.raises(ValueError, match=f"episode 1. .*{message}.*filter_episodes"):
        import_dataset(dataset)
    keyed = isinstance(dataset.observation_space, spaces.Dict)
    cls = CompressedDictReplayBuffer if keyed else CompressedReplayBuffer
    buffer = cls(9, dataset.observation_space, TWO)
    with pytest.raises(ValueError, match=f"episode 1. .*{message}"):
        fill_buffer(buffer, dataset)
    assert buffer.size() == 0


def test_an_episode_without_its_last_observation(written):
    dataset = written([(THREE, {}), (THREE[:2], TWO_STEPS)])
    assert_refused(dataset, "2 observations, but its 2 steps need 3")
    assert len(import_dataset(dataset.filter_episodes(lambda episode: episode.id != 1))) == 2


@pytest.mark.parametrize(
    ("observations", "others", "message"),
    [
        (THREE, {"actions": [0]}, "1 actions"),
        (THREE, {"rewards": [1]}, "3 observations, but its 1 steps need 2"),
        (THREE, {"terminations": [True]}, "1 terminations"),
        (THREE, {"truncations": [False] * 3}, "3 truncations"),
        (THREE[:, :2], {}, r"shape \(2,\), but needs \(3,\)"),
        ({"a": THREE, "b": THREE[:2]}, {}, r"2 observations\['b'\]"),
        ({"a": THREE}, {}, r"no observations\['b'\]"),
    ],
)
def test_other_incomplete_episodes(observations, others, message):
    keyed = isinstance(observations, dict)
    whole, space = ({"a": THREE, "b": THREE}, spaces.Dict(a=VECTOR, b=VECTOR)) if keyed else (THREE, VECTOR)
    assert_refused(theirs([(whole, {}), (observations, others)], space), message)


def test_infos_that_her_would_copy_need_a_value_for_each_step():
    env = chase(keyed=True)
    dataset = export_dataset(play(env, 2, empty(HerReplayBuffer, env)), "ours-v0")
    members = vars(dataset[0]) | {"id": None, "infos": {"grip": {"left": np.ones(1)}}}
    dataset.update_dataset_from_buffer([EpisodeBuffer(**members)])
    buffer = empty(HerReplayBuffer, env, copy_info_dict=True)
    with pytest.raises(ValueError, match=r"episode 1. It has 1 infos\['grip'\]\['left'\]"):
        fill_buffer(buffer, dataset)
    assert buffer.size() == 0


@pytest.mark.parametrize(
    "cls", [ReplayBuffer, CompressedReplayBuffer, DictReplayBuffer, CompressedDictReplayBuffer]
)
@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_a_discrete_of_another_dtype_reads_back(cls, dtype):
    space, keyed = spaces.Discrete(4, dtype=dtype), "Dict" in cls.__name__
    observed = spaces.Dict(a=space) if keyed else space
    source, copy = cls(3, observed, space), cls(3, observed, space)
    for t in np.arange(3, dtype=dtype)[:, None]:
        sides = ({"a": x} if keyed else x for x in (t, t + 1))
        source.add(*sides, t, np.ones(1), np.zeros(1), [{}])
    assert fill_buffer(copy, export_dataset(source, "ours-v0")) == 3
    assert_same_samples(source, copy)
    with pytest.raises(ValueError, match="action space"):
        fill_buffer(cls(3, observed, spaces.Discrete(5, dtype=dtype)), "ours-v0")


def test_nested_infos(written):
    kinds = "float64", "scalar", "grey", "bool", "discrete", "multi-discrete", "long tuple", "nested"
    fields = {"x": spaces.Dict({kind: SPACES[kind] for kind in kinds}), "y": spaces.Tuple([TWO, VECTOR])}
    bank = random_bank(fields=fields)
    exported = export_dataset(bank, "ours-v0")
    episodes = []
    for episode, stored in zip(exported, bank.episodes, strict=True):
        infos = row(stored.fields, [0, 0, 1, 2])
        episodes.append((episode.observations, {"infos": infos}))
    back = import_dataset(written(episodes), fields=fields)
    assert_same(back.get(back.ids).fields, bank.get(bank.ids).fields)


def test_nested_infos_of_plain_numbers(written):
    infos = {"x": {"a": [0.0, 0.1, 2.0], "t": ([0, 1, 0],), "m": list(np.arange(6).reshape(3, 1, 2))}}
    dataset = written([(THREE, {"infos": infos})])
    space = spaces.Dict(a=SPACES["scalar"], t=spaces.Tuple([TWO]), m=spaces.Box(0, 9, (1, 2), np.uint8))
    found = import_dataset(dataset, fields={"x": space}).episodes[0].fields["x"]
    np.testing.assert_equal(found, {"a": np.float32([0.1, 2]), "t": ([1, 0],), "m": [[[2, 3]], [[4, 5]]]})
    for wrong in (spaces.Dict(b=TWO), spaces.Dict(a=spaces.Dict(b=TWO)), spaces.Dict(a=VECTOR), TWO):
        with pytest.raises(ValueError, match="episode 0"):
            import_dataset(dataset, fields={"x": wrong})


def test_numeric_infos_become_fields(written):
    arm = {"at": list(np.eye(3, dtype=np.uint8))}
    infos = {"success": [False, False, True], "cost": [0.0, 0.1, np.nan], "arm": arm}
    bank = import_dataset(written([(THREE, {"infos": infos})] * 2))
    found = bank.get(bank.ids).fields
    assert found.keys() == infos.keys()
    assert_same(found["success"], np.array([False, True] * 2))
    assert_same(found["cost"], np.array([0.1, np.nan] * 2))
    np.testing.assert_equal(found["arm"]["at"], np.eye(3)[[1, 2, 1, 2]])


def test_a_field_holds_the_values_of_every_episode():
    bank = import_dataset(theirs([(THREE, {"infos": {"cost": cost}}) for cost in ([0, 0, 1], [0, 0.1, 2])]))
    assert bank.get(bank.ids).fields["cost"].tolist() == [0, 1, 0.1, 2]


def test_text_among_the_infos_is_named(written):
    with pytest.raises(ValueError, match=r"'task' is not numeric.*fields=\['done'\]"):
        import_dataset(written([(THREE, {"infos": {"done": [0, 0, 1], "task": ["go"] * 3}})]))


def test_other_infos_are_named_and_can_be_left_out(tmp_path):
    both = {"success": [0, 0, 1], "task": ["go"] * 3}
    first, second = {"early": [1] * 3, "size": np.ones((3, 2))}, {"late": [1] * 3, "size": np.ones((3, 4))}
    dataset = theirs([(THREE, {"infos": both | first}), (THREE, {"infos": both | second})])
    with pytest.raises(ValueError, match=r"Pass fields=\['success'\]") as refusal:
        import_dataset(dataset, directory=tmp_path / "bank")
    assert all(repr(name) in str(refusal.value) for name in ("task", "early", "late", "size"))
    assert not (tmp_path / "bank").exists()
    assert import_dataset(dataset, fields=["success"]).episodes[1].fields["success"].tolist() == [0, 1]
    assert not import_dataset(dataset, fields=[]).fields
    with pytest.raises(ValueError, match="'absent' is missing"):
        import_dataset(dataset, fields=["absent"])


def test_an_info_with_a_reserved_name_is_renamed():
    names = ["discount", "discount_", "meta", "reward"]
    dataset = theirs([(THREE, {"infos": {name: [n] * 3 for n, name in enumerate(names)}, "seed": 7})])
    [episode] = import_dataset(dataset).episodes
    assert {name: values[0] for name, values in episode.fields.items()} == {
        "discount__": 0,
        "discount_": 1,
        "meta_": 2,
        "reward_": 3,
    }
    assert episode.meta == {"seed": 7}


def test_metadata_that_is_too_large_is_refused_and_can_be_left_out():
    dataset = theirs([(THREE, {"seed": 7})])
    dataset.storage.update_episode_metadata([{"scene": "x" * 100_000}], [0])
    with pytest.raises(ValueError, match=r"episode 0.*'scene'.*meta_keys"):
        import_dataset(dataset)
    assert import_dataset(dataset, meta_keys=["seed"]).episodes[0].meta == {"seed": 7}


def test_arrows_form_of_a_nested_info_needs_no_pyarrow():
    rows = np.array([None, *({"t": {"0": n, "1": np.full(4, n)}} for n in (1, 2))])
    space = spaces.Dict(t=spaces.Tuple([TWO, spaces.Box(0, 9, (2, 2))]))
    np.testing.assert_equal(field("x", space, rows, 2), {"t": ([1, 2], [[[1] * 2] * 2, [[2] * 2] * 2])})


def test_combine_datasets_loses_what_the_guide_says():
    bank = random_bank(SPACES["image"], fields={"kept": VECTOR})
    combined = minari.combine_datasets([export_dataset(bank, f"{n}-v0") for n in "ab"], "both-v0")
    back = import_dataset(combined)
    assert not np.array_equal(back.episodes[0].obs[:], bank.episodes[0].obs[:])
