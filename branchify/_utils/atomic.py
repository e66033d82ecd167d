"""Write a file so that it appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from branchify.errors import BranchifyError

DRAFT_PREFIX = ".branchify-"


def write_atomically(path: Path, content: bytes) -> None:
    with drafting(path) as file:
        file.write(content)


@contextmanager
def drafting(path: Path) -> Iterator[BinaryIO]:
    """A file to write to, which takes the place of `path` if the block ends without an error."""
    try:
        target = path.resolve()
        # A folder, because temporary files are private to their owner and this one should not be.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=DRAFT_PREFIX) as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise BranchifyError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Give a file name in a folder that exists and has room."
        ) from error
