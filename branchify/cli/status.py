"""How a command ends."""

import sys

CHECK_FAILED = 1
BAD_INPUT = 2


def print_error(message: str) -> None:
    print("error:", *message.split(), file=sys.stderr)
