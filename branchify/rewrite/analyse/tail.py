"""The last steps that the branches can share: those that may as well run on the mean of their features."""

from torch import fx, nn

from branchify._utils.introspect import is_intercepted
from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.analyse.rules.registry import operation_name
from branchify.rewrite.analyse.split import Split
from branchify.rewrite.trace.graphs import Trace
from branchify.rewrite.trace.node_facts import is_users, module_of

_RESHAPES = ("flatten", "view", "reshape", "squeeze", "contiguous", "size", "getattr", "getitem")
_AFFINE_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def affine_tail(trace: Trace, split: Split, channels: Channels) -> list[fx.Node]:
    """The eval nodes from the classifier on, if nothing but reshaping follows it. Else none.

    Only then is the tail's result on the mean equal to the mean of its results, as an ensemble promises.
    """
    nodes = split.eval_cut.tail
    layers = [index for index, node in enumerate(nodes) if node in channels.macs]
    if len(layers) < 2:
        return []
    classifier, *after = tail = nodes[layers[-1] :]
    layer = module_of(classifier, trace.skeleton)
    if not isinstance(layer, _AFFINE_LAYERS) or is_users(layer) or is_intercepted(layer):
        return []
    is_called_once = all(sum(n.target == classifier.target for n in g.nodes) == 1 for g in trace.graphs)
    is_read_directly = any(path.startswith(f"{classifier.target}.") for path in channels.tensors)
    is_closed = all(source in tail for node in after for source in node.all_input_nodes)
    is_known = str(classifier.target) in channels.layers
    only_reshapes = all(_only_reshapes(node, trace.skeleton) for node in after)
    return (
        tail if is_called_once and is_known and is_closed and only_reshapes and not is_read_directly else []
    )


def _only_reshapes(node: fx.Node, skeleton: nn.Module) -> bool:
    if node.op == "call_module":
        return type(module_of(node, skeleton)) is nn.Flatten
    return node.op == "output" or operation_name(node) in _RESHAPES
