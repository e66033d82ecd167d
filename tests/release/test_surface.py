"""Programs written against the release d39fb15 keep working: its surface may only grow."""

import json
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

import branchify
from branchify import _moved
from tests.release import surface


def released(section):
    return json.loads(Path(f"surface_{section}.json").read_text())


def today(path):
    return reduce(getattr, path.split("."), branchify)


def breaks(old, new):
    """How a call that suited the `old` arguments could fail, or mean something else, with the `new`."""
    by_name = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if name not in by_name:
            yield f"{name} is gone"
            continue
        new_position, new_kind, new_default = by_name.pop(name)
        if kind != "KEYWORD_ONLY" and (new_position, new_kind) != (position, kind):
            yield f"{name} has moved"
        if default not in (None, new_default):
            yield f"{name} has another default"
    for name, (_, kind, default) in by_name.items():
        if default is None and not kind.startswith("VAR_"):
            yield f"{name} is newly required"


def test_names_and_arguments():
    old, new = released("signatures"), surface.signatures()
    assert old.keys() - new.keys() == set()
    assert [f"{name}: {how}" for name in old for how in breaks(old[name] or [], new[name] or [])] == []


def test_flags():
    new = surface.flags()
    for command, old in released("flags").items():
        names = [{flag.removesuffix(" required") for flag in flags} for flags in (old, new[command])]
        assert names[0] - names[1] == set()
        assert {flag for flag in new[command] if flag.endswith(" required")} - set(old) == set()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.zoo] * (name == "bench")) for name in surface.COMMANDS]
)
def test_json_keys(name):
    assert (
        set(released("json")[name]) - surface.keys_of(surface.printed_json(surface.COMMANDS[name])) == set()
    )


def test_old_modules_are_todays_by_attribute_and_by_import():
    for old, new in _moved.MODULES.items():
        assert today(old) is import_module(f"branchify.{old}") is import_module(f"branchify.{new}")
    for path in released("modules")["paths"]:
        assert import_module(path).__doc__


def test_old_names_are_todays():
    for old, new in _moved.NAMES.items():
        module, _, name = old.rpartition(".")
        assert getattr(import_module(f"branchify.{module}"), name) is today(new)
    with pytest.raises(AttributeError, match="'branchify' has no attribute 'absent'"):
        today("absent")


def test_no_old_path_hides_a_module_of_today():
    paths = (Path(branchify.__file__).parent / old.replace(".", "/") for old in _moved.MODULES)
    assert [p for p in paths if p.with_suffix(".py").exists() or (p / "__init__.py").exists()] == []
