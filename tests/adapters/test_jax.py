"""`adapters.jax` inside `jit` and `lax.scan`, against the bank's own methods in a plain loop."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.errors import JaxRuntimeError
from numpy.testing import assert_array_equal

from replaybank import Bank, Mixture
from replaybank.adapters import jax as inside
from replaybank.adapters.jax import pack_ids, unpack_ids

NUMBER = spaces.Box(-np.inf, np.inf, ())
PAIR = spaces.Box(-np.inf, np.inf, (2,))
WIDE = spaces.Box(-np.inf, np.inf, (2,), np.float64)
IMAGE = spaces.Box(0, 255, (32, 32, 3), np.uint8)
N_ENVS = 3
PLAIN = SimpleNamespace(
    **{
        name: lambda bank, *args, name=name, **options: getattr(bank, name)(*args, **options)
        for name in ("add", "sample", "sample_sequences", "update", "update_priorities")
    }
)


def assert_same(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    jax.tree.map(assert_array_equal, found, wanted)


def unpacked(batch):
    return batch._replace(id=unpack_ids(batch.id))


def run(function, *args):
    """To its end, and on a thread of its own, where JAX's record of a failure stays."""

    def whole():
        result = function(*args)
        jax.effects_barrier()
        return result

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(whole).result()


def small_bank(steps=6, space=PAIR, first_id=0, **options):
    """Observation t is (t, t), and the reward t."""
    bank = Bank(100, space, spaces.Discrete(3, start=1), seed=0, **options)
    bank._held.base = first_id  # as if it had taken so many steps
    for t in range(steps):
        bank.add(np.full(2, t), 1, t, np.full(2, t + 1), False, False, **dict.fromkeys(bank.fields, 0))
    return bank


def learners_bank(first_id):
    bank = Bank(
        40,
        spaces.Dict({"image": IMAGE, "state": spaces.Tuple([PAIR, spaces.Discrete(100, start=1)])}),
        spaces.Discrete(4),
        n_envs=N_ENVS,
        autoreset="same_step",
        fields={"value": NUMBER, "memory": spaces.Dict({"h": PAIR})},
        prioritized=True,
        seed=3,
    )
    bank._held.base = first_id
    return bank


def observe(xp, position):
    pixels = xp.arange(32 * 32 * 3).reshape(32, 32, 3) // 50 + position[:, None, None, None]
    pair = xp.stack([position, -position], 1).astype(np.float32)
    return {"image": pixels.astype(np.uint8), "state": (pair, position + 1)}


def act(calls, xp, bank, position, t):
    action = (position + t + xp.arange(N_ENVS)) % 4
    reached = position + action
    terminated = reached > 9
    truncated = (t + xp.arange(N_ENVS)) % 11 == 10
    following = xp.where(terminated | truncated, 0, reached)
    ids = calls.add(
        bank, observe(xp, position), action, action / 4, observe(xp, following), terminated, truncated,
        final_obs=observe(xp, reached), priority=action + 1.0, value=position * 0.5,
        memory={"h": xp.zeros((N_ENVS, 2))},
    )  # fmt: skip
    return following, ids


def act_and_learn(calls, xp, bank, position, t):
    """No call needs the result of the one before it, so only program order keeps them in turn."""
    position, ids = act(calls, xp, bank, position, t)
    batch = calls.sample(bank, 5, n_steps=1 + t % 3, beta=t / 32)
    calls.update_priorities(bank, batch.id, batch.fields["value"] + 0.25)
    sequences = calls.sample_sequences(bank, 4, 3, cross_episodes=True, keys=["state"])
    memory = {"h": sequences.obs["state"][0] + sequences.fields["memory"]["h"]}
    calls.update(bank, sequences.id, memory=memory, reward=sequences.reward + 1)
    return position, (ids, batch, sequences)


@pytest.mark.parametrize(("first_id", "x64"), [(0, False), (2**32 - 30, False), (2**40 + 2**31 - 30, True)])
def test_a_scan_does_what_the_plain_loop_does(first_id, x64):
    twin = learners_bank(first_id)
    position = np.zeros(N_ENVS, int)
    wanted = []
    for t in range(4):
        position, _ = act(PLAIN, np, twin, position, t)
    for t in range(4, 30):
        position, step = act_and_learn(PLAIN, np, twin, position, t)
        wanted.append(step)

    bank = learners_bank(first_id)

    @jax.jit
    def loop(position):
        position, _ = jax.lax.scan(partial(act, inside, jnp, bank), position, jnp.arange(4))
        return jax.lax.scan(partial(act_and_learn, inside, jnp, bank), position, jnp.arange(4, 30))[1]

    with jax.enable_x64(x64):
        ids, batches, sequences = loop(jnp.zeros(N_ENVS, int))
        jax.effects_barrier()
    assert batches.action.dtype == (np.int64 if x64 else np.int32)
    found = unpack_ids(ids), unpacked(batches), unpacked(sequences)
    assert_same(found, jax.tree.map(lambda *steps: np.stack(steps), *wanted))
    assert_same(bank.get(bank.ids), twin.get(twin.ids))
    assert_same(bank.sample(64), twin.sample(64))
    assert found[0].max() == first_id + 89 and (found[2].id == -1).any() and batches.terminated.any()


def test_calls_keep_their_order_across_functions_branches_and_eager_code():
    bank = small_bank(1)

    @jax.jit
    def write(ids, reward):
        inside.update(bank, ids, reward=jnp.full(1, reward))

    @jax.jit
    def write_if(condition):
        jax.lax.cond(condition, lambda: write(pack_ids([0]), 9.0), lambda: None)

    read = jax.jit(lambda: inside.sample(bank, 1).reward[0])
    for reward in (1.0, 2.0):
        write(pack_ids([0]), reward)
        assert read() == inside.sample(bank, 1).reward[0] == reward
    inside.update(bank, [0], reward=[3.0])
    write_if(False)
    assert read() == 3
    write_if(True)
    assert read() == 9


def test_tracing_draws_and_stores_nothing_and_keeps_no_tracer():
    bank = small_bank(prioritized=True, fields={"value": NUMBER})
    twin = small_bank(prioritized=True, fields={"value": NUMBER})

    def everything(obs):
        inside.add(bank, obs, obs[0].astype(int), 0, obs + 1, False, False, value=obs[0])
        batch = inside.sample(bank, 4)
        inside.update(bank, batch.id, value=batch.reward)
        inside.update_priorities(bank, batch.id, batch.reward)

    with jax.checking_leaks():
        jax.jit(everything).lower(jnp.ones(2))
    assert_same(bank.sample(64), twin.sample(64))


def test_one_array_may_be_both_observations():
    bank = small_bank(0)

    @jax.jit
    def stand_still(obs):
        return inside.add(bank, obs, 1, 0.0, obs, False, False, {"key": jax.random.key(0), "name": "a"})

    assert [unpack_ids(stand_still(jnp.full(2, x))) for x in (1.0, 2.0)] == [0, 1]
    held = bank.get(bank.ids)
    assert held.obs.tolist() == held.next_obs.tolist() == [[1, 1], [2, 2]]


def test_some_environments_and_a_last_observation_in_the_info():
    bank = Bank(20, PAIR, spaces.Discrete(2), n_envs=4, autoreset="same_step")

    @jax.jit
    def step(envs, obs):
        ended = envs == 3
        return inside.add(bank, obs, envs % 2, envs, obs + 1, ended, ended, {"final_obs": -obs}, env_ids=envs)

    assert unpack_ids(step(jnp.array([3, 0]), jnp.ones((2, 2)))).tolist() == [0, 1]
    assert bank.get([0, 1]).next_obs.tolist() == [[-1, -1], [2, 2]]


def test_priorities_can_be_set_inside_a_loss():
    bank = small_bank(prioritized=True)
    twin = small_bank(prioritized=True)

    def loss(scale):
        batch = inside.sample(bank, 8)
        inside.update_priorities(bank, batch.id, scale * batch.reward + 1)
        return (scale * batch.reward).sum()

    batch = twin.sample(8)
    twin.update_priorities(batch.id, 2 * batch.reward + 1)
    assert run(jax.jit(jax.grad(loss)), 2.0) == batch.reward.sum()
    assert_same(bank.sample(64), twin.sample(64))


def test_a_view_and_a_mixture():
    def build():
        banks = [small_bank(prioritized=True), small_bank(9)]
        return banks, Mixture([banks[0], banks[1].view(ids=[7, 8])], [1, 1])

    def learn(calls, mixture):
        batch = calls.sample(mixture, 8)
        calls.update(mixture, batch.id, reward=-batch.reward)
        calls.update_priorities(mixture, batch.id, batch.reward + 1)
        return calls.sample(mixture.banks[1], 4)

    banks, mixture = build()
    twins, twin_mixture = build()
    assert_same(unpacked(jax.jit(lambda: learn(inside, mixture))()), learn(PLAIN, twin_mixture))
    for bank, twin in zip(banks, twins, strict=True):
        assert_same(bank.sample(64), twin.sample(64))
        assert bank.get(bank.ids).reward.min() < 0


def test_several_rewards_and_a_banks_first_discounts():
    def learn(calls, bank, x):
        for t in range(3):
            calls.add(bank, x + t, 1, x * t, x + t + 1, False, False, discount=x / 2)
        sequences = calls.sample_sequences(bank, 2, 2)
        calls.update(bank, sequences.id, reward=-sequences.reward, discount=sequences.reward / 4)
        return sequences, calls.sample(bank, 8, n_steps=2, newest=x[1].astype(int))

    x = np.array([1, 2], np.float32)
    bank = small_bank(0, reward_space=PAIR)
    sequences, batch = map(unpacked, run(jax.jit(partial(learn, inside, bank)), x))
    assert_same((sequences, batch), learn(PLAIN, small_bank(0, reward_space=PAIR), x))
    assert batch.discount.shape == (8, 2) and sequences.fields["discount"][0, 0].tolist() == [0.5, 1]
    with pytest.raises(ValueError, match=r"reward has shape \(\)"):
        jax.eval_shape(lambda x: inside.add(bank, x, 1, x[0], x, False, False), x)


def test_ids_pack_and_unpack():
    ids = np.array([[-1, 0, 2**31], [2**32 - 1, 2**32, 2**62 + 5]])
    through = jax.jit(lambda pairs: pairs[:, ::-1])(pack_ids(ids))
    assert_array_equal(unpack_ids(through), ids[:, ::-1])
    assert_array_equal(pack_ids(through), through)
    assert unpack_ids(pack_ids(7)) == 7 and unpack_ids(pack_ids([])).shape == (0,)


def test_ids_that_jit_has_cut_are_refused():
    def forget(bank):
        run(jax.jit(lambda ids: inside.update(bank, ids, reward=jnp.zeros(6))), bank.ids)

    forget(bank := small_bank())
    assert not bank.get(bank.ids).reward.any()
    bank = small_bank(first_id=2**32)
    with pytest.raises(JaxRuntimeError, match=r"JAX has cut them. Pass pack_ids"):
        forget(bank)
    assert bank.get(bank.ids).reward.sum() == 15
    run(jax.jit(lambda: inside.update(bank, bank.ids, reward=jnp.zeros(6))))  # These never enter JAX.
    assert not bank.get(bank.ids).reward.any()


@pytest.mark.parametrize(
    ("space", "value"), [(WIDE, 0.1), (spaces.Box(0, 2**62, (2,), np.int64), 2**40 + 1)], ids=["float", "int"]
)
def test_no_value_is_narrowed(space, value):
    bank = small_bank(1, space)
    assert jax.jit(lambda: inside.sample(bank, 1))().next_obs.tolist() == [[1, 1]]

    bank = small_bank(0, space)
    obs = np.full(2, value)
    run(jax.jit(lambda reward: inside.add(bank, obs, 1, reward, obs, False, False)), 1.0)
    assert_array_equal(bank.get([0]).obs, [obs])
    with pytest.raises(JaxRuntimeError, match=r"batch.obs has \w+64 values that would change"):
        run(jax.jit(lambda: inside.sample(bank, 1)))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        inside.sample_sequences(bank, 1, 1)

    def double():
        batch = inside.sample(bank, 1)
        inside.add(bank, 2 * batch.obs[0], 1, 0, batch.obs[0], False, False)

    with jax.enable_x64(True):
        jax.jit(double)()
        jax.effects_barrier()
    assert_array_equal(bank.get([1]).obs, [2 * obs])


def _add(bank, x, **changes):
    step = {"obs": x, "action": 1, "reward": x[0], "next_obs": x, "terminated": False, "truncated": False}
    return inside.add(bank, **step | {"value": x[0]} | changes)


MISTAKES = {
    r"obs has shape \(1, 2\)": lambda bank, x: _add(bank, x, obs=x[None]),
    r"reward has shape \(2,\)": lambda bank, x: _add(bank, x, reward=x),
    r"terminated has shape \(2,\)": lambda bank, x: _add(bank, x, terminated=x > 0),
    "outside Discrete": lambda bank, x: _add(bank, x, action=0),
    "no field 'vaule'": lambda bank, x: _add(bank, x, vaule=x[0]),
    "'value' is missing": lambda bank, x: inside.add(bank, x, 1, 0, x, False, False),
    "no priorities to give": lambda bank, x: _add(bank, x, priority=x[0]),
    "or a Mixture, not a dict": lambda bank, x: inside.sample({}, 4),
    "batch_size is traced": lambda bank, x: inside.sample(bank, x[0].astype(int)),
    "length must be at least 1": lambda bank, x: inside.sample_sequences(bank, 4, 0),
    "n_steps must be": lambda bank, x: inside.sample(bank, 4, n_steps=0),
    "unexpected keyword argument 'nsteps'": lambda bank, x: inside.sample(bank, 4, nsteps=3),
    "keys is for a Dict": lambda bank, x: inside.sample(bank, 4, keys=["image"]),
    "each id is a pair": lambda bank, x: inside.update(bank, inside.sample(bank, 2).id.ravel(), value=x),
    "an id is an integer": lambda bank, x: inside.update(bank, x, value=x),
    r"value has shape \(2,\)": lambda bank, x: inside.update(bank, inside.sample(bank, 4).id, value=x),
    "4 ids and 2 priorities": lambda bank, x: inside.update_priorities(bank, inside.sample(bank, 4).id, x),
    "no priorities to update": lambda bank, x: inside.update_priorities(bank, [0, 1], x),
    "outside jax.jit": lambda bank, x: unpack_ids(inside.sample(bank, 4).id),
    "Cannot `vmap`": lambda bank, x: jax.vmap(partial(_add, bank))(jnp.stack([x, x])),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_while_tracing(message):
    bank = small_bank(fields={"value": NUMBER})
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(partial(MISTAKES[message], bank), jnp.ones(2))
    assert len(bank) == 6


def test_a_view_on_a_device_is_refused():
    bank = small_bank()
    for view in (bank.on("cpu"), bank.on(jax.devices()[0])):
        with pytest.raises(ValueError, match=r"Leave out on\(device\)"):
            jax.eval_shape(partial(inside.sample, view, 4))


def test_a_wrong_value_stops_the_program_at_that_step():
    bank = small_bank(0)
    draw = jax.jit(lambda: inside.sample(bank, 2))

    def step(obs, action):
        return obs + 1, inside.add(bank, obs, action, 0, obs + 1, False, False)

    with pytest.raises(JaxRuntimeError, match="The bank is empty"):
        run(draw)
    with pytest.raises(JaxRuntimeError, match="action holds a value outside"):
        run(jax.lax.scan, step, jnp.zeros(2), jnp.array([2, 7, 3]))
    assert len(bank) == 1 and draw().action.tolist() == [2, 2]
    bank.add_field("value", NUMBER)
    with pytest.raises(JaxRuntimeError, match="fields have changed since this function was traced"):
        run(draw)


def test_without_jax_the_error_names_the_extra():
    script = "import sys; sys.modules['jax'] = None; import replaybank.adapters.jax"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "replaybank[jax]" in result.stderr
