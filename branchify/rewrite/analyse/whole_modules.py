"""Find the blocks that must keep their own forward, because it chooses a path by the input's size."""

from torch import fx, nn

from branchify.nn.programs.operations import expect
from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.trace.node_facts import Call, facts


def kept_whole(nodes: list[fx.Node], channels: Channels, skeleton: nn.Module) -> dict[fx.Node, Call]:
    """For each node inside such a block, the call of the block. Its layers are resized like any others."""
    guards = [node for node in nodes if node.target is expect and not channels.ops[node].dropped]
    calls = {facts(guard).calls[-1] for guard in guards}
    whole = {}
    # Outer blocks last, so that they win over those inside them.
    for call in sorted(calls, key=lambda call: -len(call.path)):
        inside = [node for node in nodes[0].graph.nodes if call in facts(node).calls]
        if call.path and set(inside) <= set(nodes) and _runs_unedited(call, inside, channels, skeleton):
            whole.update(dict.fromkeys(inside, call))
    return whole


def _runs_unedited(call: Call, inside: list[fx.Node], channels: Channels, skeleton: nn.Module) -> bool:
    if len(call.args) != 1 or not all(isinstance(end, fx.Proxy) for end in (*call.args, call.result)):
        return False
    members = set(inside)
    read = {source for node in inside for source in node.all_input_nodes} - members
    given = {node for node in inside if not members.issuperset(node.users)}
    ops = (channels.ops[node] for node in inside if node in channels.ops)
    # A layer on the path that was not taken would keep the source's width.
    used = {str(node.target) for node in inside if node.op in ("call_module", "get_attr")}
    block = skeleton.get_submodule(call.path)
    owned = (name for name, _ in (*block.named_parameters(call.path), *block.named_buffers(call.path)))
    return (
        read == {call.args[0].node}
        and given <= {call.result.node}
        and not any(op.rewritten or op.dropped for op in ops)
        and all(name in used or name.rpartition(".")[0] in used for name in owned)
    )
