"""Replace operations that write in place, so that the passes may reorder and drop nodes."""

from collections import defaultdict

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.export import ExportedProgram

from branchify.engines.capture import quietly


def without_writes(program: ExportedProgram) -> ExportedProgram:
    """torch's own pass takes three times as long as the capture, so it runs only if an alias is read.

    It also inlines the subgraphs that autocast and no_grad blocks become.
    """
    if program.graph.find_nodes(op="get_attr"):
        return _by_torch(program)
    sharing: dict[int, list[fx.Node]] = defaultdict(list)
    for node in program.graph.nodes:
        value = node.meta.get("val")
        aliases = sharing[value.untyped_storage()._cdata] if isinstance(value, Tensor) else []
        if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            packet = getattr(torch.ops.aten, node.target.overloadpacket.__name__.removesuffix("_"), None)
            twin = getattr(packet, node.target._overloadname, None)
            if twin is None or twin._schema.is_mutable or not _is_unseen(node, aliases):
                return _by_torch(program)
            node.target = twin
        aliases.append(node)
    return program


@quietly()
def _by_torch(program: ExportedProgram) -> ExportedProgram:
    return program.run_decompositions({})  # type: ignore[no-any-return]


def _is_unseen(write: fx.Node, aliases: list[fx.Node]) -> bool:
    """Whether the memory is read from now on only through the write's own result."""
    return bool(aliases) and all(
        alias.op != "placeholder" and all(user <= write for user in alias.users) for alias in aliases
    )
