"""Programs written against a release keep working: its surface may only grow."""

import json
from pathlib import Path

import pytest

from tests.release import surface

FIXTURES = "format1"
# The changelog gives the upgrade step for each.
REMOVED = {"audit": {"--init", "--seed"}}
CHANGED = ["branchify.transform: init has another default"]
each_release = pytest.mark.parametrize("release", ["format1", "format2"])


def released(section, release=FIXTURES):
    return json.loads(Path(__file__).with_name(release).joinpath(f"surface_{section}.json").read_text())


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


@each_release
def test_names_and_arguments(release):
    old, new = released("signatures", release), surface.signatures()
    assert old.keys() - new.keys() == set()
    assert [f"{name}: {how}" for name in old for how in breaks(old[name] or [], new[name] or [])] == CHANGED


@each_release
def test_flags(release):
    new = surface.flags()
    for command, old in released("flags", release).items():
        names = [{flag.removesuffix(" required") for flag in flags} for flags in (old, new[command])]
        assert names[0] - names[1] == REMOVED.get(command, set())
        assert {flag for flag in new[command] if flag.endswith(" required")} - set(old) == set()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.zoo] * (name == "bench")) for name in surface.COMMANDS]
)
def test_json_keys(name):
    assert (
        set(released("json")[name]) - surface.keys_of(surface.printed_json(surface.COMMANDS[name])) == set()
    )
