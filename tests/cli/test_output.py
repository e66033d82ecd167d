"""What every command has in common: a quick start, and messages in its own words."""

import errno
import io
import subprocess
import sys
from contextlib import redirect_stdout

import pytest

from branchify.cli import app, main
from branchify.cli.output import flags_by_keyword, with_flags

COMMANDS = [command.callback.__name__ for command in app.registered_commands]
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from branchify.cli import main
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as end:
        print("status", end.code or 0)
"""


def test_help_the_version_and_a_wrong_flag_need_no_torch():
    lines = ["--version", "--help", *(f"{name} --help" for name in COMMANDS), "train --wrong"]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *lines], text=True)
    assert [line for line in printed.splitlines() if line.startswith("status ")] == [
        *["status 0"] * (len(lines) - 1),
        "status 2",
    ]
    assert "<bool>" not in printed


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass task='regression', or ema=False.", "Pass --task regression, or --no-ema."),
        ("batch_size must be a number.", "--batch-size must be a number."),
        ("Choose with label_columns (overwrite=True).", "Choose with --label-column (--overwrite)."),
        ("risk=0.05 needs more. Leave out task.", "--risk 0.05 needs more. Leave out --task."),
        ("Name the `task`.", "Name the --task."),
        ("The task of runs/risk=0.1/batch_size.csv is unknown=", None),
    ],
)
def test_keywords_become_flags(message, expected):
    flags = {
        name: f"--{name.replace('_', '-')}" for name in ("task", "no_ema", "batch_size", "risk", "overwrite")
    }
    flags_by_keyword.set(flags | {"ema": "--ema", "label_columns": "--label-column"})
    assert with_flags(message) == (expected or message)


def test_a_name_cannot_steer_the_terminal(command):
    assert r"\x1b[2J" in command("predict", "model.safetensors", "\x1b[2J.png")[2]


def test_a_full_disk_is_an_error_line(capsys):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    with redirect_stdout(Full()), pytest.raises(SystemExit, match="2"):
        main(["--version"])
    assert "No space left" in capsys.readouterr().err
