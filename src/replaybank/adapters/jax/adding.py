"""Adding a step from inside a JAX program."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from replaybank.adapters.jax import host, ids, stand_ins
from replaybank.bank.bank import Bank
from replaybank.bank.internals import Internals
from replaybank.bank.view import View


def _rehearse(bank: Bank, step: tuple[Any, ...], others: dict[str, Any]) -> None:
    """Raise what `add` would for these names, shapes and dtypes. A recorder checks as its bank does."""
    obs, action, reward, next_obs, terminated, truncated = step
    keywords = stand_ins.keywords(bank, others)
    if np.ndim(keywords.get("env_ids", 0)) == 1:
        keywords["env_ids"] = np.arange(len(keywords["env_ids"]))
    bank.recorder(n_envs=bank.n_envs).add(
        stand_ins.in_space(bank.observation_space, "obs", obs),
        stand_ins.in_space(bank.action_space, "action", action),
        stand_ins.zeros(reward),
        stand_ins.in_space(bank.observation_space, "next_obs", next_obs),
        np.zeros_like(stand_ins.zeros(terminated), bool),
        np.zeros_like(stand_ins.zeros(truncated), bool),
        **keywords,
    )


def _without_keys(info: Any) -> Any:
    """JAX's random keys are no NumPy arrays, and a bank reads none."""

    def is_key(value: Any) -> bool:
        return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)

    return jax.tree.map(lambda value: None if is_key(value) else value, info)


def add(
    bank: Bank | View,
    obs: Any,
    action: Any,
    reward: Any,
    next_obs: Any,
    terminated: Any,
    truncated: Any,
    info: Mapping[str, Any] | None = None,
    **others: Any,
) -> jax.Array:
    """Store one step as `Bank.add` does, each time that the program gets here.

    The calls of this module take effect in program order, also from one compiled function to the next. Call
    `jax.effects_barrier()` before you use the bank's own methods. JAX refuses them under `jax.vmap`: give
    the bank `n_envs`, and add the whole vector's step.

    A wrong name or shape is refused while JAX traces. A wrong value stops the running program with a
    `JaxRuntimeError` that has the bank's message, and that step is not stored. If the program ran in the
    background, JAX repeats that error in this thread's later programs that have ordered callbacks.

    :param bank: a `Bank`, or a view of a whole one
    :param obs: as in `Bank.add`. It and the other values may be traced.
    :param action: as in `Bank.add`
    :param reward: as in `Bank.add`
    :param next_obs: as in `Bank.add`
    :param terminated: as in `Bank.add`
    :param truncated: as in `Bank.add`
    :param info: as in `Bank.add`. All of it is copied to the host, so `final_obs` is cheaper.
    :param others: the fields, and the other keywords of `Bank.add`
    :returns: the id, or for a vector one for each environment, as pairs of uint32: see `unpack_ids`
    :raises ValueError: as `Bank.add` does

    Example::

        walks = replaybank.Bank(1000, bank.observation_space, bank.action_space)

        def step(obs, action):
            next_obs = obs + action
            add(walks, obs, action, 1.0, next_obs, False, False)
            return next_obs, None

        jax.lax.scan(step, jnp.zeros(4), jnp.array([0, 1, 1]))
        jax.effects_barrier()
        assert len(walks) == 3
    """
    owner = Internals(bank).bank
    step = obs, action, reward, next_obs, terminated, truncated
    # A subclass's `add` may take other forms.
    if type(owner).add is Bank.add and any(map(host.is_traced, jax.tree.leaves((step, others)))):
        _rehearse(owner, step, others)
    if others.get("discount") is not None and host.is_tracing():
        # Sequences that are traced after this have to know already that the bank will have discounts.
        owner.update([], discount=np.zeros((0, *getattr(owner.reward_space, "shape", ()))))
    lead = () if owner.n_envs is None else (owner.n_envs,)
    if others.get("env_ids") is not None:
        lead = np.shape(stand_ins.zeros(others["env_ids"]))

    def store(*args: Any, **keywords: Any) -> np.ndarray:
        return ids.pack_ids(bank.add(*args, **keywords))

    return host.call(store, ids.form(lead), *step, _without_keys(info), **others)
