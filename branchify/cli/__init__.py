"""The `branchify` command. Exit status: 0 fine, 1 a check failed, 2 bad input.

Each command imports its work when it runs, so that help and a wrong flag answer without loading torch.
"""

import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from branchify.cli.audit import audit
from branchify.cli.bench import bench
from branchify.cli.calibrate import calibrate
from branchify.cli.deploy import deploy
from branchify.cli.evaluate import evaluate
from branchify.cli.export import export
from branchify.cli.output import BAD_INPUT, flags_by_keyword, print_notice
from branchify.cli.predict import predict
from branchify.cli.stack import stack
from branchify.cli.train import train
from branchify.errors import BranchifyError


class _PlainSwitches:
    """Typer's help shows a switch as if it took a value of <bool>."""

    def get_params(self, ctx: Any) -> Any:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for switch in (each for each in parameters if getattr(each, "is_flag", False)):
            switch.metavar = " "
        return parameters


class _Group(_PlainSwitches, TyperGroup): ...


class _Command(_PlainSwitches, TyperCommand): ...


app = typer.Typer(cls=_Group, add_completion=False, pretty_exceptions_enable=False)
for command in (audit, train, deploy, calibrate, evaluate, predict, stack, export, bench):
    app.command(cls=_Command)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"branchify {version('branchify')}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Turn a CNN into an ensemble that costs what the one network did."""
    group: Any = context.command
    options = [each for each in group.commands[context.invoked_subcommand].params if each.opts[0][0] == "-"]
    negated = {f"no_{each.name}": each.secondary_opts[0] for each in options if each.secondary_opts}
    flags_by_keyword.set({each.name: each.opts[0] for each in options} | negated)


def main(args: Sequence[str] | None = None) -> None:
    args = (sys.argv[1:] if args is None else args) or ["--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_notice("warning", message)
            status = app(args, prog_name="branchify", standalone_mode=False)
            sys.stdout.flush()  # a full disk may show only now
            sys.exit(status)
    except BranchifyError as error:
        print_notice("error", error)
    except typer.TyperException as error:
        print_notice("error", f"{error.format_message().rstrip('.')}. See --help.")
    except OSError as error:
        print_notice("error", f"{error.filename or 'The output'} failed: {error.strerror or error}.")
    sys.exit(BAD_INPUT)
