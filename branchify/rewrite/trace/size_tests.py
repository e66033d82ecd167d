"""Code such as `if x.shape != skip.shape: x = interpolate(x, skip.shape[2:])`, which decoders are full of.

Where the sizes are equal, the path for unequal ones often changes nothing. A trace that always takes it
needs no guard, and so runs at every input size.
"""

import operator

from torch import fx, nn

from branchify.rewrite.trace.node_facts import facts, is_users

Site = tuple[object, int]  # a code object, and an instruction in it
SITE = "sizes_found_equal_at"  # the key in a guard's `meta`


def compares_two_maps(node: fx.Node) -> bool:
    """Whether it is `==` or `!=` of sizes that both come from tensors, and are not their channel counts."""
    return node.target in (operator.eq, operator.ne) and all(
        isinstance(side, fx.Node) and not _is_batch_or_channels(side) for side in node.args
    )


def _is_batch_or_channels(size: fx.Node) -> bool:
    if size.target is operator.getitem and isinstance(whole := size.args[0], fx.Node):
        return whole.target in ("size", getattr) and size.args[1] in (0, 1)
    return size.target == "size" and size.args[1:] in ((0,), (1,))


def sites_in(graph: fx.Graph, skeleton: nn.Module) -> list[Site]:
    """The tests in the user's own code that found two sizes equal."""
    guards = (node for node in graph.nodes if SITE in node.meta)
    own = (guard for guard in guards if is_users(skeleton.get_submodule(facts(guard).path)))
    return list(dict.fromkeys(guard.meta[SITE] for guard in own))
