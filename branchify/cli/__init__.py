"""The `branchify` command. Exit status: 0 fine, 1 a check failed, 2 bad input."""

import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from branchify.cli.audit import audit
from branchify.cli.bench import bench
from branchify.cli.calibrate import calibrate
from branchify.cli.evaluate import evaluate
from branchify.cli.export import export
from branchify.cli.predict import predict
from branchify.cli.stack import stack
from branchify.cli.status import BAD_INPUT, print_error
from branchify.cli.train import train
from branchify.errors import BranchifyError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (audit, train, calibrate, evaluate, predict, stack, export, bench):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"branchify {version('branchify')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Turn a CNN into an ensemble that costs what the one network did."""


def main(args: Sequence[str] | None = None) -> None:
    args = (sys.argv[1:] if args is None else args) or ["--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print("warning:", message, file=sys.stderr)
            sys.exit(app(args, prog_name="branchify", standalone_mode=False))
    except BranchifyError as error:
        print_error(str(error))
    except typer.TyperException as error:
        print_error(f"{error.format_message().rstrip('.')}. See --help.")
    sys.exit(BAD_INPUT)
