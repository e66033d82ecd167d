"""The options of `transform`, as flags of the commands that branch a model to measure it."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import typer

from branchify._utils.checks import MAX_CLASSES, check_count
from branchify.cli.flags import numbers, option

transform_option = partial(option, "Transform")

N = Annotated[int | None, transform_option("Number of branches.", "3", "--n", "-n")]
Groups = Annotated[str | None, transform_option("Each branch's groups.", "1 to n", metavar="1,2,3")]
Split = Annotated[str | None, transform_option("Module where branches start.", "last one or two stages")]
SharedGroups = Annotated[int | None, transform_option("Groups in the trunk.", "1")]
InputSize = Annotated[
    str | None, transform_option("Size at which MACs are matched.", "the model's own", metavar="C,H,W")
]
Widths = Annotated[str | None, transform_option("parity, paper, latency or legacy.", "parity")]
Head = Annotated[str | None, transform_option("mean, linear or attention.", "mean")]
NumClasses = Annotated[int | None, typer.Option(help="Build the model with this many classes.")]


def transform_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Of a command's arguments, those that were given for `transform`, checked."""
    from branchify.rewrite.options import check_options

    if flags["num_classes"] is not None:
        check_count("num_classes", flags["num_classes"], MAX_CLASSES)
    given = {name: flags.get(name) for name in ("n", "split", "shared_groups", "widths", "head")}
    given["groups"] = numbers("--groups", flags["groups"], "1,2,3")
    given["input_size"] = numbers("--input-size", flags["input_size"], "3,224,224")
    options = {name: value for name, value in given.items() if value is not None}
    check_options(**options)
    return options
