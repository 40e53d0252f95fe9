"""A bank of the joint steps of a PettingZoo `ParallelEnv`. It does not import PettingZoo."""

from collections.abc import Collection, Mapping
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from replaybank._class_only import class_only
from replaybank.bank.bank import Bank
from replaybank.bank.internals import Internals
from replaybank.bank.keywords import Path
from replaybank.schema import values
from replaybank.schema.tree import Tree, mapped

__all__ = ["ParallelBank"]

_FROM_THE_ENV = "observation_space", "action_space", "reward_space", "n_envs", "autoreset"


def _possible_agents(env: Any) -> list[Any]:
    name = type(env).__name__
    if hasattr(env, "agent_iter"):
        raise ValueError(
            f"{name} is an AECEnv, whose agents take turns. Pass the game's parallel_env(), or "
            "pettingzoo.utils.aec_to_parallel(env)."
        )
    if not callable(getattr(env, "observation_space", None)):
        raise ValueError(f"{name} is not a PettingZoo ParallelEnv. For Gymnasium's, use Bank.for_env.")
    agents = list(getattr(env, "possible_agents", ()))
    if not agents:
        raise ValueError(f"{name} lists no possible_agents, and the bank needs a place for each. Set them.")
    if any(type(agent) not in (str, int) for agent in agents) or len(set(agents)) < len(agents):
        raise ValueError(f"possible_agents must be different strings or ints, not {agents}. Rename them.")
    return agents


def _blank(tree: Tree) -> Any:
    """Zeros; or where a discrete space does not hold zero, the nearest value that it does."""
    parts = [np.zeros(leaf.shape, leaf.dtype) for leaf in tree.leaves]
    for leaf, part in zip(tree.leaves, parts, strict=True):
        if leaf.range:
            part[...] = np.clip(part, *leaf.range)
    return tree.join(parts)


class _Last(NamedTuple):
    """The last step that `add` stored."""

    id: int
    left: set[Any]  # the agents that had their last observation in it, if the episode went on


class _Agents:
    """What an absent agent has, and the checks of PettingZoo's dicts. The bank's spaces say all of it."""

    def __init__(self, bank: Bank) -> None:
        observations: Any = bank.observation_space
        actions: Any = bank.action_space
        are_dicts = isinstance(observations, spaces.Dict) and isinstance(actions, spaces.Dict)
        self.names = list(observations.spaces) if are_dicts else []
        shapes = {getattr(space, "shape", None) for space in (bank.reward_space, bank.fields.get("alive"))}
        is_joint = are_dicts and list(actions.spaces) == self.names and shapes == {(len(self.names),)}
        if not is_joint or bank.n_envs is not None:
            raise ValueError("This bank does not hold the joint steps of one ParallelEnv. Use it as a Bank.")
        self.trees = {agent: Tree(observations[agent], "the observation space") for agent in self.names}
        # One array on both sides would look like an observation that the step has overwritten.
        self.obs = {agent: _blank(tree) for agent, tree in self.trees.items()}
        self.next_obs = {agent: _blank(tree) for agent, tree in self.trees.items()}
        self.actions = {agent: _blank(Tree(actions[agent], "the action space")) for agent in self.names}

    def check(self, **dicts: Any) -> None:
        for name, given in dicts.items():
            if not isinstance(given, Mapping):
                raise ValueError(f"{name} must be a dict by agent, not a {type(given).__name__}.")
            if unknown := [agent for agent in given if agent not in self.trees]:
                raise ValueError(
                    f"{name} has the unknown agent {unknown[0]!r}. The possible agents are {self.names}."
                )

    def mask(self, agents: Collection[Any]) -> np.ndarray:
        return np.array([agent in agents for agent in self.names])

    def numbers(self, name: str, given: Mapping[Any, Any]) -> np.ndarray:
        found = np.zeros(len(self.names))
        for place in np.flatnonzero(self.mask(given)).tolist():
            label = f"{name}[{self.names[place]!r}]"
            value = values.numeric(label, given[self.names[place]])
            if value.shape:
                raise ValueError(f"{label} has shape {value.shape}, but needs to be a single value.")
            found[place] = value
        return found

    def flags(self, name: str, given: Mapping[Any, Any]) -> np.ndarray:
        found = self.numbers(name, given)
        if not values.survives(found, np.dtype(bool)):
            raise ValueError(f"{name} must be true or false for each agent, not {dict(given)}.")
        return found.astype(bool)

    def require(self, agents: np.ndarray, why: str, **dicts: Mapping[Any, Any]) -> None:
        for name, given in dicts.items():
            if (missing := agents & ~self.mask(given)).any():
                raise ValueError(
                    f"{name} has no entry for {self.names[missing.argmax()]!r}, which {why}. Pass the dicts "
                    "that the environment took and gave."
                )

    def is_same(self, agent: Any, stored: Any, given: Any) -> bool:
        """`stored` is a batch of one observation."""
        tree = self.trees[agent]
        pairs = zip(tree.split("obs", stored), tree.check(f"obs[{agent!r}]", given, ()), strict=True)
        return all(a.tobytes() == b.tobytes() for a, b in pairs)


class ParallelBank(Bank):
    """A `Bank` whose transition is one step of all the agents of a PettingZoo `ParallelEnv`.

    In a batch, `obs`, `action` and `next_obs` are dicts by agent. `reward`, `discount` and `fields["alive"]`
    have a last axis with an entry for each of `possible_agents`. `alive` is true for an agent that acted in
    that step, so it is the mask for a loss. An absent agent has zeros, and one that terminated has the
    discount 0. The episode ends with its last agent.

    An n-step sum ends at each agent's own termination. If an agent is truncated while others play on, its
    last step bootstraps, but a sum that reaches past that step has the discount 0.

    `load`, `open`, `copy`, `select` and pickles give a `ParallelBank`, and need no environment. `Bank` opens
    its files too. `extend`, `add_episode` and recorders take a `Bank`'s arguments, with every agent present.

    :param env: a `ParallelEnv`, which is read for its agents and spaces, and is not kept
    :param capacity: the most joint steps to hold, or None to drop none
    :param options: the other arguments of `Bank`, such as `fields` for a global state
    :raises ValueError: if `env` is of another kind, or an option is one that `env` decides

    Example::

        from mpe2 import simple_spread_v4

        env = simple_spread_v4.parallel_env()
        joint = ParallelBank(env, 100_000)
        obs, _ = env.reset()
        while env.agents:
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            next_obs, rewards, terminations, truncations, infos = env.step(actions)
            joint.add(obs, actions, rewards, next_obs, terminations, truncations, infos)
            obs = next_obs
        assert joint.sample(32).reward.shape == (32, 3)
    """

    _last: _Last | None = None  # None after a load or a copy

    def __init__(self, env: Any, capacity: int | None, **options: Any) -> None:
        agents = _possible_agents(env)
        if fixed := [name for name in _FROM_THE_ENV if name in options]:
            raise ValueError(
                f"A ParallelBank takes no {fixed[0]}: its one environment decides. Leave it out."
            )
        fields = dict((options.pop("fields", None) or {}).items())
        if "alive" in fields:
            raise ValueError("A ParallelBank has the field 'alive' already. Give yours another name.")
        super().__init__(
            capacity,
            spaces.Dict([(agent, env.observation_space(agent)) for agent in agents]),
            spaces.Dict([(agent, env.action_space(agent)) for agent in agents]),
            reward_space=spaces.Box(-np.inf, np.inf, (len(agents),)),
            fields={"alive": spaces.Box(0, 1, (len(agents),), np.bool_), **fields},
            **options,
        )
        self.update([], discount=np.zeros((0, len(agents))))  # so it has discounts from the start

    @classmethod
    def for_env(cls, env: Any, capacity: int | None, **options: Any) -> "ParallelBank":
        """The same as `ParallelBank(env, capacity, **options)`."""
        return cls(env, capacity, **options)

    @class_only
    def load(cls, path: Path, *, seed: int | None = None) -> "ParallelBank":
        """It has the arguments and errors of `Bank.load`, and refuses a bank that has no agents."""
        return cls._with_agents(super().load(path, seed=seed))

    @class_only
    def open(cls, directory: Path, *, readonly: bool = False, seed: int | None = None) -> "ParallelBank":
        """It has the arguments and errors of `Bank.open`, and refuses a bank that has no agents."""
        return cls._with_agents(super().open(directory, readonly=readonly, seed=seed))

    @staticmethod
    def _with_agents(bank: Any) -> "ParallelBank":
        try:
            bank._agents = _Agents(bank)
        except ValueError:
            bank.close()
            raise
        return bank

    @cached_property
    def _agents(self) -> _Agents:
        return _Agents(self)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for derived in ("_agents", "_last"):
            state["attributes"].pop(derived, None)
        return state

    @property
    def possible_agents(self) -> list[Any]:
        """The agents, in the order of the last axis of `reward`, `discount` and `fields["alive"]`."""
        return list(self._agents.names)

    def _last_observations(self, last: _Last, obs: Mapping[Any, Any]) -> dict[Any, Any]:
        """Those of the agents that left in the step before, if the loop has dropped them from `obs`.

        With zeros in their place, `obs` would not be the previous `next_obs`, and would start an episode.
        """
        agents = self._agents
        if not (dropped := last.left - obs.keys()):
            return {}
        try:
            before = self.get([last.id])
        except KeyError:
            return {}
        goes_on = all(agents.is_same(agent, before.next_obs[agent], obs[agent]) for agent in obs)
        if before.terminated[0] or before.truncated[0] or not goes_on:
            return {}
        return {agent: mapped(itemgetter(0), before.next_obs[agent]) for agent in dropped}

    def add(  # type: ignore[override]
        self,
        obs: Mapping[Any, Any],
        actions: Mapping[Any, Any],
        rewards: Mapping[Any, Any],
        next_obs: Mapping[Any, Any],
        terminations: Mapping[Any, Any],
        truncations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None = None,
        **fields: Any,
    ) -> int:
        """Store one joint step, whole or not at all, from the dicts that the environment took and gave.

        An agent's last observation is `next_obs` of its last step, and so also `obs` of the step after, in
        which it is not `alive`. If the loop resets the environment early, call `end_episode`.

        :param obs: the observations that the actions were chosen for
        :param actions: the actions. That of an agent which has left is not stored.
        :param rewards: the rewards
        :param next_obs: the observations that `step` returned
        :param terminations: whether each agent reached a terminal state
        :param truncations: whether each was cut short
        :param infos: not stored
        :param fields: a value for each of your own fields, and perhaps `priority`
        :returns: the id
        :raises ValueError: for an unknown agent, or a missing entry of one that acted; and as `Bank.add` does
        """
        agents = self._agents
        agents.check(obs=obs, actions=actions, rewards=rewards, next_obs=next_obs)
        agents.check(terminations=terminations, truncations=truncations)
        if obs is next_obs:
            raise ValueError(
                "obs is the same dict as next_obs, so the step has overwritten it. Copy obs before each "
                "step, as in copy.deepcopy(obs)."
            )
        if own := [name for name in ("alive", "discount") if name in fields]:
            raise ValueError(f"A ParallelBank finds {own[0]} from the agents' flags. Leave it out.")
        terminated = agents.flags("terminations", terminations)
        truncated = agents.flags("truncations", truncations)
        is_listed = agents.mask(terminations)
        stays = is_listed & ~terminated & ~truncated
        alive = is_listed & agents.mask(actions)
        last = self._last or _Last(Internals(self).summary().ids.stop - 1, set(agents.names if self else ()))
        # Some environments go on listing an agent that has left.
        was_in_play = is_listed & agents.mask(obs) & (stays | ~agents.mask(last.left))
        agents.require(was_in_play, "was in play", actions=actions)
        agents.require(agents.mask(actions) & agents.mask(next_obs), "acted", terminations=terminations)
        agents.require(alive, "acted", obs=obs, rewards=rewards, truncations=truncations)
        agents.require(stays, "is in play", next_obs=next_obs)
        if not alive.any():
            raise ValueError("No agent acted in this step. Reset the environment once it has no agents.")
        is_over = not stays.any()
        taken = {agent: actions[agent] for agent, acted in zip(agents.names, alive, strict=True) if acted}
        added = super().add(
            {**agents.obs, **obs, **self._last_observations(last, obs)},
            agents.actions | taken,
            agents.numbers("rewards", rewards),
            {**agents.next_obs, **next_obs},
            is_over and terminated[alive].all(),
            is_over and truncated[alive].any(),
            discount=(alive & ~terminated & agents.mask(next_obs)).astype(np.float32),
            alive=alive,
            **fields,
        )
        left = {agent for agent, is_in in zip(agents.names, stays, strict=True) if not is_in}
        self._last = _Last(added, set() if is_over else left & next_obs.keys())
        return added
