"""What a command prints, and how it ends."""

import json
import re
import sys
from collections.abc import Mapping
from contextvars import ContextVar

from branchify._utils.text import visible

CHECK_FAILED = 1
BAD_INPUT = 2

# Of the running command: each keyword's flag, and under "no_KEYWORD" the flag that turns a switch off.
flags_by_keyword: ContextVar[Mapping[str, str]] = ContextVar("flags_by_keyword")
_KEYWORD = re.compile(
    r"""(?<![^\s(])(?P<quoted>`)?(?P<name>[a-z_]+)(?(quoted)`)
    (?P<assigned>=(?P<value>'[\w-]*'|"[\w-]*"|True|False|[\d.e-]*\d|))?
    (?=[.,:;)]*(\s|$))""",
    re.VERBOSE,
)


def print_text(text: str) -> None:
    """A class may have a name that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(map(visible, text.split("\n"))).encode(encoding, "backslashreplace").decode(encoding))


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, default=str))


def print_notice(kind: str, message: object) -> None:
    """An error or a warning, on one line and in the command's own words."""
    print(f"{kind}:", visible(with_flags(" ".join(str(message).split()))), file=sys.stderr)


def with_flags(message: str) -> str:
    """Messages are written for Python: `task='regression'` becomes `--task regression`."""
    flags = flags_by_keyword.get({})

    def as_flag(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        is_marked = match["assigned"] or match["quoted"] or "_" in name
        before, after = message[: match.start()].lower(), message[match.end() :]
        is_spoken_of = before.endswith("leave out ") or after.startswith(" must be")
        if name not in flags or not (is_marked or is_spoken_of):
            return match[0]
        if value == "False":
            return flags.get(f"no_{name}", match[0])
        return flags[name] if value in (None, "", "True") else flags[name] + " " + value.strip("'\"")

    return _KEYWORD.sub(as_flag, message)
