"""The one exception that users need to catch."""

from collections.abc import Iterable
from difflib import get_close_matches


class BranchifyError(Exception):
    """Bad input. The message names the place, the cause and what to do next."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no choice is close."""
    close = get_close_matches(word, list(choices), n=3)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def missing_extra(what: str, extra: str) -> BranchifyError:
    return BranchifyError(
        f'{what} needs the {extra} extra. In your clone of branchify: pip install ".[{extra}]"'
    )


def summarise(error: BaseException) -> str:
    """Another library's exception, short enough to quote inside one of ours."""
    first_line = str(error).strip().partition("\n")[0].rstrip(". ")
    return f"{type(error).__name__}: {first_line[:300]}"
