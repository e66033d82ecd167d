"""A checksum for ONNX files. The format has none, and runs damaged weights without a word.

It is the model's doc_string, written after all else. A tool that edits the graph saves that field in its
usual place, so the edited file is not held to it.
"""

import zlib
from pathlib import Path

from branchify.errors import BranchifyError

_DOC_STRING = b"\x32"  # protobuf's tag for field 6, with a length
_TEXT = b"branchify crc32 %08x"
_DIGITS = 8


def sealed(graph: bytes) -> bytes:
    return graph + _seal_of(graph)


def require_intact(path: Path) -> None:
    content, blank = memoryview(path.read_bytes()), _seal_of(b"")
    graph, seal = content[: -len(blank)], content[-len(blank) :]
    if seal[:-_DIGITS] == blank[:-_DIGITS] and seal != _seal_of(graph):
        raise BranchifyError(f"{path} does not match its checksum: it is damaged. Copy or export it again.")


def _seal_of(graph: bytes | memoryview) -> bytes:
    text = _TEXT % zlib.crc32(graph)
    return _DOC_STRING + bytes([len(text)]) + text
