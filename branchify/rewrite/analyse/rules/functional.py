"""Rules for the functional forms of layers, whose weights are arguments, and for attention."""

from torch import Tensor

from branchify.rewrite.analyse.rules.pointwise import channel_counts_in, tie_broadcast
from branchify.rewrite.analyse.rules.registry import Dims, Op, Unsupported, rule
from branchify.rewrite.analyse.widths import Dim, Width, divide, fix, join, size_of, tie
from branchify.rewrite.trace.node_facts import facts


def _tie_vectors(op: Op, channels: Dim, first_position: int, *names: str) -> None:
    for position, name in enumerate(names, first_position):
        if op.arg(position, name) is not None:
            tie(channels, op.dims(op.arg(position, name))[-1])


@rule("linear")
def linear(op: Op) -> Dims:
    weight = op.dims(op.arg(1, "weight"))
    if len(weight) != 2:
        raise Unsupported
    tie(op.input[-1], weight[1])
    _tie_vectors(op, weight[0], 2, "bias")
    op.mac_factors = (*weight, *op.input[:-1])
    return *op.input[:-1], weight[0]


@rule("conv1d conv2d conv3d")
def conv(op: Op) -> Dims:
    outputs, per_group, *kernel = op.dims(op.arg(1, "weight"))
    if len(op.input) != len(kernel) + 2:
        raise Unsupported
    batch, inputs, *space = op.input
    fix([kernel, space])
    groups = op.concrete(op.arg(6, "groups", 1))
    if groups == 1:
        tie(inputs, per_group)
    elif groups == size_of(inputs) == size_of(outputs):
        tie(inputs, outputs)
        op.rewrite(6, "groups", inputs)
    else:
        raise Unsupported
    _tie_vectors(op, outputs, 2, "bias")
    op.mac_factors = (outputs, per_group, op.shape[0], *op.shape[2:], *kernel)
    return batch, outputs, *op.shape[2:]


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_conv(op: Op) -> Dims:
    inputs, outputs, *kernel = op.dims(op.arg(1, "weight"))
    if len(op.input) != len(kernel) + 2 or op.concrete(op.arg(6, "groups", 1)) != 1:
        raise Unsupported
    batch, given, *space = op.input
    fix([kernel, space])
    tie(given, inputs)
    _tie_vectors(op, outputs, 2, "bias")
    op.mac_factors = (inputs, outputs, op.shape[0], *space, *kernel)
    return batch, outputs, *op.shape[2:]


@rule("batch_norm instance_norm")
def batch_norm(op: Op) -> Dims:
    _tie_vectors(op, op.input[1], 1, "running_mean", "running_var", "weight", "bias")
    return op.input


@rule("group_norm")
def group_norm(op: Op) -> Dims:
    fix(channel_counts_in(op.symbolic(op.arg(1, "num_groups"))))
    divide(op.input[1], op.concrete(op.arg(1, "num_groups")))
    _tie_vectors(op, op.input[1], 2, "weight", "bias")
    return op.input


@rule("layer_norm rms_norm")
def layer_norm(op: Op) -> Dims:
    given = op.arg(1, "normalized_shape")
    if isinstance(given, tuple | list):
        # Lengths that follow the image stay as they are written.
        pairs = zip(op.input[-len(given) :], given, strict=True)
        op.rewrite(1, "normalized_shape", tuple(dim if isinstance(dim, Width) else n for dim, n in pairs))
    operands = [op.dims(node) for node in op.node.all_input_nodes if isinstance(op.concrete(node), Tensor)]
    return tie_broadcast(operands, op.shape)


@rule("matmul bmm mm")
def matmul(op: Op) -> Dims:
    operands = op.arg(0, "input"), op.arg(1, "other", op.kwargs.get("mat2"))
    left, right = map(op.dims, operands)
    if min(len(left), len(right)) < 2:
        raise Unsupported
    tie(left[-1], right[-2])
    if all(facts(node).reads_image for node in operands):
        # Attention scales such a product by a constant that was computed from this width.
        op.keep(left[-1])
    result = *tie_broadcast([left[:-2], right[:-2]], op.shape[:-2]), left[-2], right[-1]
    op.mac_factors = (*result, left[-1])
    return result


@rule("scaled_dot_product_attention")
def attention(op: Op) -> Dims:
    query, key, value = (op.dims(op.arg(i, name)) for i, name in enumerate(("query", "key", "value")))
    if op.kwargs.get("enable_gqa"):
        raise Unsupported
    mask = op.symbolic(op.arg(3, "attn_mask"))
    fix([query[-2], key[-2], value[-2], mask])
    tie(query[-1], key[-1])
    if op.kwargs.get("scale") is not None:
        op.keep(query[-1])
    heads = tie_broadcast([dims[:-2] for dims in (query, key, value, mask or ())], op.shape[:-2])
    op.mac_factors = (*heads, query[-2], key[-2], join([query[-1], value[-1]]))
    return *heads, query[-2], value[-1]
