"""Write a file so that it appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from branchify.errors import BranchifyError

DRAFT_PREFIX = ".branchify-draft-"


def write_atomically(path: Path, content: bytes) -> None:
    with drafting(path) as file:
        file.write(content)


@contextmanager
def drafting(path: Path) -> Iterator[BinaryIO]:
    """A file to write to, which takes the place of `path` if the block ends without an error."""
    try:
        target = path.resolve()
        # A sibling gets the permissions of any new file there, which a temporary file does not.
        draft = target.with_name(DRAFT_PREFIX + secrets.token_hex(8))
        try:
            with draft.open("x+b") as file:
                if target.is_file():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BranchifyError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Give a file name in a folder that exists and has room."
        ) from error
