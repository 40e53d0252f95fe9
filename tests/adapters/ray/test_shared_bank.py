"""A shared bank on a real Ray cluster of two nodes, both on loopback. The whole file shares one cluster."""

import os
import pickle
import re
import runpy
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import methodcaller
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from replaybank import Bank, Recorder, View
from replaybank.adapters.ray import Shard, SharedBank, Writer
from replaybank.adapters.ray.shared.inbox import MOST_BYTES
from tests.adapters.ray.sharing import (
    PATIENCE,
    STRIDE,
    Remote,
    codes,
    held,
    new_bank,
    picture,
    play,
    truncated,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("cluster")
FLUSH = methodcaller("flush")
SECOND_NODE = {"resources": {"second": 0.1}}


def public(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def exchange_totals(shared):
    """After the first call every learner has reported, and after the second it has heard of the others."""
    shared.counts()
    return shared.counts()


def test_writers_and_shards_have_every_member_of_recorders_and_views():
    assert public(Writer) >= public(Recorder) - {"take"}
    assert public(Shard) >= public(View)


def test_each_shard_gets_its_writers_steps_whole_and_once():
    with SharedBank(new_bank(601, gamma=0.5), n_shards=2, min_size=90) as shared:
        writers = [shared.writer(chunk_length=7) for _ in range(4)]
        assert [writer.rank for writer in writers] == [0, 1, 0, 1]
        learner = Remote(shared.shard(1), **SECOND_NODE)
        actor = Remote(writers[0], **SECOND_NODE)
        playing = actor.start(play, codes(0, 55))
        for step in range(55):  # before either learner has used its shard
            for index in (1, 2, 3):
                play(writers[index], codes(index, step, step + 1))
        ray.get(playing)
        assert learner(lambda shard: shard.sample(8).discount.max()) == 0.5
        shard = pickle.loads(pickle.dumps(shared.shard(0)))
        assert len(shard.sample(8).id) == 8
        actor(methodcaller("close"))
        for writer in writers[1:]:
            writer.close()
        assert sorted(held(shard)) == codes(0, 55) + codes(2, 55)
        assert sorted(learner(held)) == codes(1, 55) + codes(3, 55)
        assert sorted(truncated(shard)) == [54, 2 * STRIDE + 54]
        assert sorted(map(len, shard.episodes)) == [5, 5] + [10] * 10
        assert ray.get([each.host.frameworks.remote() for each in (actor, learner)]) == [set(), set()]

        for index in (4, 5):
            with shared.writer() as writer:
                play(writer, codes(index, 400))
        counts = [(each["held"], each["inserted"], each["sampled"]) for each in shared.counts()]
        assert counts == [(301, 510, 8), (300, 510, 8)]
    with pytest.raises(ValueError, match="closed"):
        shared.writer()
    with pytest.raises(ValueError, match="closed"):
        play(writer, [0])


def test_a_shard_gives_what_a_local_bank_does(tmp_path):
    def fill(target):
        for step in range(30):
            now = np.array([step, STRIDE + step])
            flags = now % 10 == 9, np.zeros(2, bool)
            rewards = np.stack([now, -now], 1)
            others = {"priority": now + 1, "timeout": now, "discount": [0.5, 1.0]}
            target.add(picture(now), now % 5, rewards, picture(now + 1), *flags, **others)
        target.add_episode(
            picture(np.arange(4)), [0, 1, 2], np.ones((3, 2)), terminated=True, timeout=[7, 8, 9]
        )

    options = {"prioritized": True, "alpha": 1.0, "fields": {"timeout": spaces.Box(0, np.inf, ())}}
    options["reward_space"] = spaces.Box(-np.inf, np.inf, (2,))
    vector = {"n_envs": 2, "autoreset": "disabled"}
    local = new_bank(**options, **vector)
    fill(local)
    with SharedBank(new_bank(**options)) as shared, shared.shard(0) as shard:
        writer = shared.writer(**vector, chunk_length=4)
        fill(writer)
        with pytest.raises(ValueError, match="obs"):
            writer.add(np.zeros(3), 0, 0, np.zeros(3), False, False, timeout=0)
        with pytest.raises(ValueError, match="Flush"):
            pickle.dumps(writer)
        writer.flush()
        for each in (shard, local):
            each.update(each.ids[:3], timeout=np.ones(3))
            each.update_priorities(each.ids[:2], [5.0, 6.0])
        np.testing.assert_equal(shard.get(shard.ids, n_steps=3), local.get(local.ids, n_steps=3))
        batch = shard.sample(64, beta=1.0)
        assert batch.weight.max() == 1 and batch.weight.min() < 1

        tensors = shard.on("cpu")
        assert isinstance(next(tensors.batches(4, prefetch=1, timeout=PATIENCE)).obs, torch.Tensor)
        assert shard.sample_sequences(2, 5).obs.shape == (2, 5, 24, 24)
        assert shard.sample_windows(3, obs=(0, 1)).obs.shape == (3, 2, 24, 24)
        steps = shard.sample_episodes(5, timeout=PATIENCE).action_mask.sum()
        assert shard.sample(6, newest=2).id.min() >= shard.ids[-2]
        assert_array_equal(shard.priorities(shard.ids), local.priorities(local.ids))
        np.testing.assert_equal(shard.get_sequences(shard.ids[:2], 3), local.get_sequences(local.ids[:2], 3))
        with pytest.raises(ValueError, match="n_steps"):
            shard.sample(1000, n_steps=0)
        assert shared.counts()[0]["sampled"] == 64 + 2 * 4 + 2 * 5 + 3 + steps + 6
        with pytest.raises(TypeError, match="in use"):
            pickle.dumps(shard)
        tensors.save(tmp_path / "shard")
        play_on = (
            picture(np.array([30, 31])),
            [0, 0],
            np.ones((2, 2)),
            picture(np.array([31, 32])),
            [0, 0],
            [0, 0],
        )
        writer.add(*play_on, timeout=[0, 0])
        writer.close()
        assert shard.get(shard.ids[-2:]).truncated.all()
        assert_array_equal(Bank.load(tmp_path / "shard").get(local.ids).obs, local.get(local.ids).obs)


def test_each_side_waits_for_the_other_and_says_so():
    limit = {"samples_per_insert": 2, "min_size": 20, "tolerance": 20}
    with SharedBank(new_bank(), **limit) as shared, shared.shard(0) as shard:
        writer = shared.writer(chunk_length=10)
        play(writer, codes(0, 10))
        writer.flush()
        for draw in (
            lambda: shard.sample(1, timeout=0),
            lambda: next(shard.on("cpu").batches(1, timeout=0.05)),
        ):
            with pytest.raises(
                TimeoutError, match=r"learner of shard 0.*its writers.*holds 10.*min_size is 20"
            ):
                draw()

        play(writer, codes(0, 10, 30))
        writer.flush()  # The writer is now ahead by the tolerance.
        play(writer, codes(0, 30, 50))
        with pytest.raises(
            TimeoutError, match=r"A writer .* for the learner of shard 0, which has sampled 0"
        ):
            play(writer, codes(0, 50, 51), timeout=0.05)
        with pytest.raises(TimeoutError, match="A writer"):
            writer.flush(timeout=0.05)
        assert len(shard) == 30

        shard.sample(40)
        writer.flush()
        shard.sample(40)  # The learner is now ahead by the tolerance.
        with pytest.raises(
            TimeoutError, match=r"sampled 80 transitions, where samples_per_insert asks for 60"
        ):
            shard.sample(1, timeout=0.05)
        play(writer, codes(0, 50, 51))
        writer.flush()
        shard.sample(2)
        assert held(shard) == codes(0, 51) and truncated(shard) == []
        (counts,) = shared.counts()
        assert (counts["inserted"], counts["sampled"]) == (51, 82)
        assert counts["writers_waited"] > 0 and counts["samplers_waited"] > 0

        # With both sides running freely, and a batch that is larger than twice the tolerance.
        with ThreadPoolExecutor(1) as pool:
            playing = pool.submit(play, writer, codes(0, 51, 1011), timeout=PATIENCE)
            for sampled in range(82 + 64, 2000, 64):
                shard.sample(64, timeout=PATIENCE)
                assert -64 <= 2 * (len(shard) - 20) - sampled <= 20 + 2 * 10
            playing.result()

        # A writer may leave without waiting, so the next one waits in its place.
        play(writer, codes(0, 1011, 1015))
        writer.close()
        with pytest.raises(TimeoutError, match="A writer"):
            for index in range(1, 10):
                with shared.writer(timeout=1) as brief:
                    play(brief, codes(index, 50))


@pytest.mark.parametrize("prioritized", [False, True])
def test_the_weighted_mean_over_all_learners_is_that_of_one_bank(prioritized):
    """One shard has many transitions of low priority and reward, and the other few of high."""
    one = new_bank(prioritized=prioritized)
    with SharedBank(new_bank(prioritized=prioritized), n_shards=2) as shared:
        shards = [shared.shard(rank).__enter__() for rank in range(2)]
        for index, (steps, scale) in enumerate([(300, 1), (60, 40)]):
            with shared.writer() as writer:
                for target in (writer, one):
                    for code in codes(index, steps):
                        play(target, [code], **{"priority": scale * (1 + code % 7)} if prioritized else {})
        if prioritized:
            shards[1].update_priorities(shards[1].ids[:10], np.full(10, 900.0))
            one.update_priorities(one.ids[300:310], np.full(10, 900.0))
        exchange_totals(shared)

        def mean(sources, draw, scaled=False):
            batches = [draw(source) for source in sources]
            weights = np.concatenate([np.asarray(batch.weight) for batch in batches])
            rewards = np.concatenate([batch.reward.reshape(len(batch.weight), -1)[:, 0] for batch in batches])
            assert weights.dtype == np.float32
            return (weights * rewards).mean() / (weights.mean() if scaled else 1)

        options = {"beta": 0.7, "normalize": "buffer"}
        for draw in (
            methodcaller("sample", 20_000, **options),
            methodcaller("sample_windows", 20_000, **options),
            methodcaller("sample_sequences", 20_000, 2, **options),
            lambda source: next(source.on("cpu").batches(20_000, prefetch=0, **options)),
        ):
            assert_allclose(mean(shards, draw), mean([one], draw), rtol=0.06)
        # Each shard draws among its own newest, and has its own number of episodes.
        for each in shards:
            each.sample(1, newest=100)
            each.sample_episodes(1)
        exchange_totals(shared)
        newest = one.view(ids=one.ids[200:])
        found = mean(shards, methodcaller("sample", 20_000, newest=100, **options))
        assert_allclose(found, mean([newest], methodcaller("sample", 20_000, **options)), rtol=0.06)
        draw = methodcaller("sample_episodes", 10_000, length=1)
        assert_allclose(mean(shards, draw), mean([one], draw), rtol=0.1)
        draw = methodcaller("sample", 20_000)
        assert_allclose(mean(shards, draw, True), mean([one], draw, True), rtol=0.06)
        # With a beta of 1, that is the plain mean over the transitions, whatever the size of a batch.
        small = np.mean([mean(shards, methodcaller("sample", 16, beta=1.0)) for _ in range(500)])
        assert_allclose(small, np.mean(held(one)), rtol=0.06)
        # Before the other shard has reported on these, its share is estimated.
        if not prioritized:
            assert_allclose(shards[0].sample(1, newest=90).weight, 2 * 90 / (90 + 60))


def test_what_waits_for_an_absent_learner_is_bounded_and_none_of_it_is_lost():
    noise = np.random.default_rng(0).integers(0, 256, (201, 256, 256), np.uint8)
    bank = Bank(1000, spaces.Box(0, 255, (256, 256), np.uint8), spaces.Discrete(2))
    with SharedBank(bank) as shared:
        writer = shared.writer(chunk_length=4)
        fitting = MOST_BYTES // noise[0].nbytes
        with pytest.raises(TimeoutError, match="learner of shard 0, which has not started"):
            for step in range(200):
                timeout = PATIENCE if step < fitting // 2 else 2
                writer.add(noise[step], 0, step, noise[step + 1], False, False, timeout=timeout)
        assert step <= fitting + 3 * 4
        with shared.shard(0) as shard:
            writer.flush()
            assert_array_equal(shard.get(shard.ids).obs, noise[:step])


def test_bad_ranks_snapshots_and_too_few_writers_are_refused_and_lose_nothing(tmp_path):
    Bank(1000, spaces.Discrete(3), spaces.Discrete(5)).save(tmp_path / "other")
    new_bank(999).save(tmp_path / "smaller")
    with SharedBank(new_bank(), n_shards=2, patience=1) as shared:
        for rank in (-1, 2, 0.5):
            with pytest.raises(ValueError, match="rank must be"):
                shared.shard(rank)
        with shared.writer() as writer:
            play(writer, codes(0, 25))
        with pytest.raises(ValueError, match="other spaces"):
            shared.shard(0, restore=tmp_path / "other")
        shard = shared.shard(0, restore=tmp_path / "later")  # as if only the learner's node had it
        (tmp_path / "other").rename(tmp_path / "later")
        with pytest.raises(ValueError, match="other spaces"):
            len(shard)
        with pytest.raises(ValueError, match=r"999.*this shard has.*1000"):
            len(shared.shard(0, restore=tmp_path / "smaller"))

        shard = shared.shard(0)
        with pytest.raises(ValueError, match="Shard 0 is taken"):
            shared.shard(0)
        twin = pickle.loads(pickle.dumps(shard))
        shard.save(tmp_path / "first")
        with ThreadPoolExecutor(2) as pool:
            for attempt in [pool.submit(len, twin), pool.submit(shared.shard, 0, restore=tmp_path / "first")]:
                assert "Shard 0 is taken" in str(attempt.exception())
        assert held(shard) == codes(0, 25)

        with pytest.raises(ValueError, match="snapshot of shard 0"):
            len(shared.shard(1, restore=tmp_path / "first"))
        second = shared.shard(1)
        with pytest.raises(ValueError, match=r"fewer writers \(1\) than shards \(2\)"):
            second.sample(1)
        with shared.writer() as writer:
            play(writer, codes(1, 5))
        assert held(second) == codes(1, 5)


def test_a_dead_writer_loses_only_what_it_had_not_sent_and_nobody_waits_for_ever():
    with SharedBank(new_bank(), min_size=500, samples_per_insert=1, patience=0.5) as shared:
        actor = Remote(shared.writer(chunk_length=100))
        actor(play, codes(0, 25))
        actor(FLUSH)  # No learner has them yet.
        actor(play, codes(0, 25, 28))
        os.kill(actor.pid, signal.SIGKILL)
        shard = shared.shard(0)
        wait_until(lambda: truncated(shard) == [24])
        assert held(shard) == codes(0, 25) and list(map(len, shard.episodes)) == [10, 10, 5]
        with pytest.raises(ConnectionError, match=r"its writers.*All of them have died"):
            shard.sample(1)

        # A task that ends without closing its writer loses nothing.
        ray.get(ray.remote(num_cpus=0)(play).remote(shared.writer(), codes(1, 13)))
        wait_until(lambda: truncated(shard) == [24, STRIDE + 12])
        assert held(shard) == codes(0, 25) + codes(1, 13)

        shard = None  # A shard that is dropped frees its rank.
        writer = shared.writer()
        with pytest.raises(
            ConnectionError, match=r"learner of shard 0, which has died or closed it.*restore="
        ):
            play(writer, codes(2, 5000))
    with pytest.raises(ConnectionError, match="closed"):
        writer.flush()


def test_a_dead_learner_is_restored_and_its_writers_go_on(tmp_path):
    path = tmp_path / "shard"
    with SharedBank(new_bank(), samples_per_insert=1, tolerance=1000) as shared:
        learner = Remote(shared.shard(0))
        learner(len)
        steady, unlucky, gone = writers = [shared.writer() for _ in range(3)]
        for index, writer in enumerate(writers):
            play(writer, codes(index, 15))
            writer.flush()
        learner(methodcaller("sample", 7))
        learner(methodcaller("save", path))
        play(unlucky, codes(1, 15, 23))
        unlucky.flush()
        gone.close()
        os.kill(learner.pid, signal.SIGKILL)
        play(steady, codes(0, 15, 20))
        steady.flush()

        shard = shared.shard(0, restore=path).__enter__()
        play(unlucky, codes(1, 23, 30))
        unlucky.flush()
        assert sorted(held(shard)) == codes(0, 20) + codes(1, 15) + codes(1, 23, 30) + codes(2, 15)
        assert truncated(shard) == [STRIDE + 14, 2 * STRIDE + 14]
        assert shared.counts()[0]["sampled"] == 7

        # This learner dies with a chunk that it has saved and not yet confirmed, so the next gets it again.
        def save_and_fail(chunk):
            add_once(chunk)
            if len(chunk):
                shard.save(path)
                raise OSError("The learner fails.")

        add_once = shard._gate.part.add_once
        shard._gate.part.add_once = save_and_fail
        play(steady, codes(0, 20, 25))
        steady.flush()
        before = held(shard)
        wait_until(lambda: shard._gate.feed.failure)
        with pytest.raises(OSError, match="The learner fails"):
            shard.sample(1)
        with shared.shard(0, restore=path) as restored:
            play(steady, codes(0, 25, 30))
            steady.flush()
            assert before[-5:] == codes(0, 20, 25) and held(restored) == before + codes(0, 25, 30)
            assert truncated(restored) == [STRIDE + 14, 2 * STRIDE + 14]


def test_the_example_trains_two_learners_as_one():
    main = runpy.run_path(Path(__file__).parents[3] / "examples" / "bank_apex.py")["main"]
    flags = "--env ALE/Freeway-v5 --actors 2 --steps 560 --min-size 200"
    weights, counts = main(flags.split())
    assert_array_equal(*weights)
    assert np.isfinite(weights).all()
    assert [each["sampled"] for each in counts] == [320, 320]


def test_a_lost_node_takes_only_its_own_learner_and_writer(cluster, tmp_path):
    """The last test, since the node stays lost."""
    (node,) = cluster.worker_nodes
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)

    def ours_on_that_node():
        titles = []
        for child in raylet.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                titles += child.cmdline()[:1]
        return re.findall("ray::(Hub|Inbox)", " ".join(titles))

    with SharedBank(new_bank(), n_shards=2) as shared:
        kept = shared.shard(0).__enter__()
        lost = Remote(shared.shard(1), **SECOND_NODE)
        actor = Remote(shared.writer(), **SECOND_NODE)
        writer = shared.writer(chunk_length=5)
        play(writer, codes(1, 10))
        writer.flush()
        wait_until(lambda: ours_on_that_node() == [])  # An earlier test's may still be ending.
        lost(len)
        assert ours_on_that_node() == ["Inbox"]  # so chunks cross the network once
        play(writer, codes(1, 10, 15))
        writer.flush()
        lost(methodcaller("save", tmp_path / "shard"))
        actor(play, codes(0, 15))
        actor(FLUSH)

        processes = raylet.children(recursive=True)
        cluster.remove_node(node, allow_graceful=False)
        wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes))
        wait_until(lambda: truncated(kept) == [14])
        assert held(kept) == codes(0, 15) and len(kept.sample(4).id) == 4
        assert shared.writer().rank == 0

        play(writer, codes(1, 15, 22))
        with shared.shard(1, restore=tmp_path / "shard") as restored:
            play(writer, codes(1, 22, 40))
            writer.flush()
            assert held(restored) == codes(1, 40) and truncated(restored) == []
