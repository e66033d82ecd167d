import pytest

from branchify.cli import main


@pytest.fixture
def command(capsys):
    """Gives the exit status, stdout and stderr."""

    def run(*args):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, args)))
        return (ending.value.code or 0, *capsys.readouterr())

    return run
