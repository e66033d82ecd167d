"""What programs can rely on, read from whichever branchify is imported."""

import contextlib
import dataclasses
import inspect
import io
import json
from importlib import import_module

import typer.main

from branchify import cli

PUBLIC = [f"branchify{name}" for name in ("", ".metrics", ".schedules", ".stacking", ".stacking.lightning")]
TINY = "tests.release.networks:tiny"
TRAIN = f"train {TINY} --data data --epochs 2 --batch-size 4 --groups 1,2"
# Run in a copy of the fixtures.
COMMANDS = {
    "audit": f"audit {TINY} --input-size 3,16,16 --groups 1,2 --tolerance 0.2",
    "train": f"{TRAIN} --out new --compare --snapshots 2",
    "evaluate": "evaluate finished --data data",
    "stack": "stack finished --out scored.safetensors",
    "stack without data": f"stack {TINY} checkpoints --out unscored.safetensors",
    "export": "export finished --out model.pt2",
    "bench": f"bench {TINY} --input-size 3,16,16 --groups 1,2 --seconds 0 --batch-size 2",
}


def public_objects():
    for module in map(import_module, PUBLIC):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", (item := getattr(module, name))
            for owner in item.__mro__ if inspect.isclass(item) else ():
                if owner.__module__.startswith("branchify"):
                    fields = owner.__dataclass_fields__ if dataclasses.is_dataclass(owner) else {}
                    for member in (*fields, *vars(owner)):
                        if not member.startswith("_"):
                            yield f"{module.__name__}.{name}.{member}", getattr(item, member, None)


def signatures():
    """Each public name with its [name, kind, default] for each argument, or None if it takes none."""
    return {name: _arguments(item) for name, item in public_objects()}


def _arguments(item):
    if not callable(item) or (inspect.isclass(item) and issubclass(item, Exception)):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(item).parameters.values()
    ]


def flags():
    """Each command's flags and arguments, as "NAME" or "NAME required"."""
    root = typer.main.get_command(cli.app)
    found = {}
    for name, command in {"": root, **root.commands}.items():
        spellings = ((s, p.required) for p in command.params for s in (*p.opts, *p.secondary_opts))
        found[name] = [f"{spelling} required" if required else spelling for spelling, required in spellings]
    return found


def printed_json(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        cli.main([*command.split(), "--json"])
    return json.loads(printed.getvalue())


def keys_of(document, path=""):
    """The path of every key. The items of a list share theirs."""
    if isinstance(document, list):
        return set().union(*(keys_of(item, f"{path}[]") for item in document))
    if not isinstance(document, dict):
        return set()
    return set().union(*({f"{path}.{k}"} | keys_of(inner, f"{path}.{k}") for k, inner in document.items()))
