"""No field may be named like a keyword. One that was stored so opens with `_` after its name."""

import inspect
import shutil
from pathlib import Path

import pytest
from gymnasium import spaces

from replaybank import Bank

DATA = Path(__file__).parents[1] / "data" / "version6"
TWO = spaces.Discrete(2)
KEYWORDS = {
    name
    for method in (Bank.add, Bank.extend, Bank.add_episode, Bank.update)
    for name, parameter in inspect.signature(method).parameters.items()
    if parameter.kind != parameter.VAR_KEYWORD
}
# The stored banks have `priority`, `priority_` and the others with no `_`. Field i holds 10 * i + the id.
OPENED = ["priority__", "priority_", "env_ids_", "final_obs_", "meta_", "discount_", "has_final_obs_"]


@pytest.mark.parametrize("name", sorted(KEYWORDS | {"discount", "has_final_obs"}))
def test_a_keyword_is_refused_with_a_name_to_use(name):
    with pytest.raises(ValueError, match=f"cannot be called '{name}'.*'{name}_'"):
        Bank(4, TWO, TWO, fields={name: TWO})


@pytest.mark.parametrize("name", ["reserved_names.snapshot", "reserved_names"])
def test_a_stored_field_opens_under_a_free_name(name, tmp_path):
    is_folder = (DATA / name).is_dir()
    path = shutil.copytree(DATA / name, tmp_path / name) if is_folder else DATA / name
    with Bank.open(path) if is_folder else Bank.load(path) as bank:
        assert list(bank.fields) == OPENED
        bank.add(0, 0, 0, 1, False, False, **{field: 10 * i + 3 for i, field in enumerate(OPENED)})
        bank.update([0], meta_=[99])
        bank.save(tmp_path / "saved")
    expected = {field: list(range(10 * i, 10 * i + 4)) for i, field in enumerate(OPENED)}
    expected["meta_"][0] = 99
    for again in [Bank.load(tmp_path / "saved").copy(), *([Bank.load(path)] if is_folder else [])]:
        assert {field: values.tolist() for field, values in again.get(again.ids).fields.items()} == expected
