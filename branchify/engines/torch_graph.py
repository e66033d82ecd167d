"""A captured program as a torch module that takes channels_last inputs, with its norms folded."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.nn.utils import fuse_conv_bn_weights

from branchify.engines.capture import quietly

aten = torch.ops.aten
_CONVS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
_ASSERTIONS = (aten._assert_scalar.default, aten._assert_tensor_metadata.default)


def for_torch(program: ExportedProgram) -> fx.GraphModule:
    """Its `forward` takes the inputs and gives the outputs as flat tuples, and may write to the inputs."""
    with quietly():
        if program.graph.find_nodes(op="get_attr") or _writes_to_a_view(program.graph):
            program = program.run_decompositions({})  # slow, but it leaves no write and no autocast block
        module = program.module(check_guards=False)
    for node in list(module.graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # a view does not take every layout
        elif node.target is aten.batch_norm.default:
            _fold_norm(module, node)
        elif node.target in _ASSERTIONS:
            module.graph.erase_node(node)  # the result is checked at several batch sizes instead
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:
            module.graph.erase_node(node)
    module.graph.set_codegen(fx.CodeGen())
    lean = fx.GraphModule(module, module.graph).requires_grad_(False)
    for weight in lean.parameters():
        weight.data = in_channels_last(weight.data)
    return lean


def in_channels_last(x: Tensor) -> Tensor:
    """Always a copy."""
    return x.clone(memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format)


def _writes_to_a_view(graph: fx.Graph) -> bool:
    """In another layout the view could be a copy, and the write would be lost."""
    viewed = set()
    for node in graph.nodes:
        if isinstance(node.target, OpOverload) and isinstance(value := node.meta.get("val"), Tensor):
            memory = value.untyped_storage()._cdata
            if node.target._schema.is_mutable and memory in viewed:
                return True
            if node.target.is_view:
                viewed.add(memory)
    return False


def _fold_norm(module: fx.GraphModule, norm: Any) -> None:
    """Into the conv before it, if nothing else reads that conv and both have stored weights."""
    conv, gain, shift, mean, variance, is_training, _, eps, _ = norm.args
    if conv.target not in _CONVS or len(conv.users) > 1 or is_training:
        return
    images, kernel, bias, *geometry = conv.args if len(conv.args) > 2 else (*conv.args, None)
    sources = (kernel, bias, mean, variance, eps, gain, shift)
    if any(isinstance(source, fx.Node) and source.op != "get_attr" for source in sources):
        return
    values: Any = fx.map_arg(sources, lambda source: attrgetter(str(source.target))(module))
    folded = fuse_conv_bn_weights(*values)
    names = f"{conv.name}_weight", f"{conv.name}_bias"
    for name, value in zip(names, folded, strict=True):
        module.register_parameter(name, value)
    with module.graph.inserting_before(conv):
        conv.args = (images, *map(module.graph.get_attr, names), *geometry)
    norm.replace_all_uses_with(conv)
    module.graph.erase_node(norm)
