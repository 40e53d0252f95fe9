"""What a ring holds."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from gymnasium import spaces

from replaybank import _saved
from replaybank.schema.saved_spaces import in_native_order, space_from_state, space_state
from replaybank.schema.tree import Tree, observation_tree

MAX_TRANSITIONS = 1 << 31
MAX_ENVS = 1 << 16
AUTORESETS = "next_step", "same_step", "disabled", "no_final_obs"
NEXT_STEP, SAME_STEP, DISABLED, NO_FINAL_OBS = AUTORESETS
_COMPRESSIONS = re.compile(r"auto|none|zstd(-[0-9]{1,6}|1?[0-9]|2[0-2])")
DISCOUNT = "discount"  # among the fields of sequences, windows and episodes, if the bank has discounts
# No field may have one of these names: they are keywords of `add`, `extend`, `add_episode` or `update`.
RESERVED_NAMES = (
    *("self", "obs", "action", "reward", "next_obs", "terminated", "truncated", "info", "ids"),
    *("env_ids", "final_obs", "priority", "meta", "discount", "has_final_obs"),
)


def free_name(name: str, others: Collection[str]) -> str:
    """`name`, or if it is reserved, the same with as many `_` after it as it takes to be none of `others`."""
    if name in RESERVED_NAMES:
        while (name := name + "_") in others:
            pass
    return name


def _saved_fields(saved: list[_saved.State]) -> dict[str, spaces.Space]:
    names = [_saved.field(each, "name", str) for each in saved]
    return {
        free_name(name, names): space_from_state(_saved.field(each, "space", dict))
        for name, each in zip(names, saved, strict=True)
    }


def _checked_reward_space(space: object) -> spaces.Space:
    if not isinstance(space, spaces.Box) or not Tree(space, "the reward space").elements:
        raise ValueError(
            f"reward_space must be a Box with an entry for each objective or agent, not {space!r}. For a "
            "single reward, leave it out."
        )
    return in_native_order(space, "the reward space")


@dataclass(frozen=True)
class Schema:
    capacity: int  # the slots in the ring
    observation_space: spaces.Space
    action_space: spaces.Space
    n_envs: int = 1
    is_vector: bool = True  # whether `add` takes a leading axis of environments
    autoreset: str = DISABLED
    fields: Mapping[str, spaces.Space] = field(default_factory=dict)
    compression: str = "auto"  # or "none", or "zstd" followed by a level
    grows: bool = False  # the ring gets more slots before it would drop a transition
    reward_space: spaces.Space | None = None  # a Box; without one, a reward is a single number
    has_discounts: bool = False  # whether any step has been given one

    def __post_init__(self) -> None:
        vars(self).update(
            observation_space=in_native_order(self.observation_space, "the observation space"),
            action_space=in_native_order(self.action_space, "the action space"),
            fields={name: in_native_order(x, f"the space of {name}") for name, x in self.fields.items()},
        )
        if self.reward_space is not None:
            vars(self).update(reward_space=_checked_reward_space(self.reward_space))

    @cached_property
    def reward_shape(self) -> tuple[int, ...]:
        """That of one step's reward, and of its discount."""
        return () if self.reward_space is None else tuple(map(int, self.reward_space.shape or ()))

    @property
    def held(self) -> int:
        """The most transitions that can be read."""
        return MAX_TRANSITIONS if self.grows else self.capacity

    def trees(self) -> tuple[Tree, Tree, dict[str, Tree]]:
        """Those of the observation, the action and each field."""
        fields = {name: Tree(space, f"the space of {name}") for name, space in self.fields.items()}
        return observation_tree(self.observation_space), Tree(self.action_space, "the action space"), fields

    def state(self) -> _saved.State:
        return vars(self) | {
            "observation_space": space_state(self.observation_space),
            "action_space": space_state(self.action_space),
            "reward_space": None if self.reward_space is None else space_state(self.reward_space),
            "fields": [{"name": name, "space": space_state(space)} for name, space in self.fields.items()],
        }

    @classmethod
    def from_state(cls, state: _saved.State) -> Schema:
        n_envs = _saved.integer(state, "n_envs", 1, MAX_ENVS)
        has_reward_space = state.get("reward_space") is not None
        schema = cls(
            _saved.integer(state, "capacity", n_envs, MAX_TRANSITIONS),
            space_from_state(_saved.field(state, "observation_space", dict)),
            space_from_state(_saved.field(state, "action_space", dict)),
            n_envs,
            _saved.field(state, "is_vector", bool),
            _saved.field(state, "autoreset", str),
            _saved_fields(_saved.field(state, "fields", list)),
            _saved.field(state, "compression", str),
            _saved.field(state, "grows", bool),
            space_from_state(_saved.field(state, "reward_space", dict)) if has_reward_space else None,
            _saved.field(state, "has_discounts", bool),
        )
        _saved.expect(
            schema.autoreset in AUTORESETS
            and _COMPRESSIONS.fullmatch(schema.compression)
            and (schema.is_vector or n_envs == 1),
            "its options are not valid",
        )
        return schema
