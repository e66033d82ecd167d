"""Make the trunk and the branches. This is the only phase that allocates weights."""

import copy
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from branchify._utils.introspect import first_weight, private_copy, tensors_of
from branchify.nn.layers import GroupedLinear, Scope
from branchify.nn.programs.subnet import Subnet
from branchify.rewrite.analyse.channels import Channels
from branchify.rewrite.analyse.split import Split
from branchify.rewrite.analyse.whole_modules import kept_whole
from branchify.rewrite.build.emit import Script, branch_script, resolve, trunk_script
from branchify.rewrite.build.hooks import hook_blocks, hook_layers
from branchify.rewrite.build.initialise import FreshWeights, fit_to
from branchify.rewrite.solve.cost_model import Choice
from branchify.rewrite.trace.graphs import Trace

# The values for a tensor, given its path and value in the source, its new shape and its layer's groups.
Fill = Callable[[str, Tensor, tuple[int, ...], int], Tensor]


class Builder:
    def __init__(
        self, source: nn.Module, trace: Trace, channels: Channels, split: Split, fresh: FreshWeights
    ) -> None:
        self.source, self.trace, self.skeleton = source, trace, trace.skeleton
        self.channels, self.split, self.fresh = channels, split, fresh

    def trunk(self, choice: Choice, regrouped: bool) -> Subnet:
        tied: dict[Tensor, Tensor] = {}

        def fill(path: str, old: Tensor, shape: tuple[int, ...], groups: int) -> Tensor:
            if regrouped and old.shape != shape:
                return self._like(old, self.fresh.draw(path, old, shape, groups), trainable=True)
            if old not in tied:
                tied[old] = self._like(old, fit_to(old, shape), trainable=old.requires_grad)
            return tied[old]

        layers = self._layers([cut.trunk for cut in self.split.cuts], choice, fill)
        scripts = [trunk_script(cut, self.channels, self.trace, choice.sizes) for cut in self.split.cuts]
        return self._subnet(layers, scripts, is_trunk=True)

    def branch(self, choice: Choice, draw: Fill) -> Subnet:
        tied: dict[Tensor, Tensor] = {}

        def fill(path: str, old: Tensor, shape: tuple[int, ...], groups: int) -> Tensor:
            if old not in tied or tied[old].shape != shape:
                tied[old] = self._like(old, draw(path, old, shape, groups), trainable=True)
            return tied[old]

        layers = self._layers([cut.tail for cut in self.split.cuts], choice, fill)
        scripts = [branch_script(cut, self.channels, self.trace, choice) for cut in self.split.cuts]
        return self._subnet(layers, scripts, is_trunk=False)

    def trunk_after(self, earlier: Split) -> Subnet:
        """For eval mode: the source's layers from an earlier split to this one."""
        start, stop = earlier.eval_cut, self.split.eval_cut

        def fill(path: str, old: Tensor, shape: tuple[int, ...], groups: int) -> Tensor:
            return self._like(old, old.detach(), trainable=False)

        layers = self._layers([stop.trunk[len(start.trunk) :]], Choice(), fill)
        program = branch_script(start, self.channels, self.trace, Choice(), until=stop).program
        return Subnet(layers, program, program)

    def _subnet(self, layers: nn.Module, scripts: list[Script], is_trunk: bool) -> Subnet:
        hook_layers(layers, self.source)
        regions = [region for script in scripts for region, _ in script.blocks]
        hook_blocks(layers, self.source, self.trace, regions, self.split.name, is_trunk)
        # None is the path of checkpointed steps.
        kept = {None, *(path for path, module in layers.named_modules() if isinstance(module, Scope))}
        evaluating, training = scripts
        blocks = ([block for _, block in script.blocks if block.path in kept] for script in scripts)
        return Subnet(layers, evaluating.program, training.program, *blocks).train(self.source.training)

    def _source_tensor(self, path: str) -> Tensor:
        try:
            tensor: Tensor = attrgetter(path)(self.source)
        except AttributeError:
            # A constant that forward made, which the tracer stored on the skeleton.
            tensor = attrgetter(path)(self.skeleton).to(first_weight(self.source).device)
        return tensor

    @staticmethod
    def _like(old: Tensor, values: Tensor, trainable: bool) -> Tensor:
        values = values.to(old.device, old.dtype)
        if old.ndim == 4 and not old.is_contiguous() and old.is_contiguous(memory_format=torch.channels_last):
            values = values.contiguous(memory_format=torch.channels_last)
        is_parameter = isinstance(old, nn.Parameter)
        return nn.Parameter(values, trainable and old.is_floating_point()) if is_parameter else values

    def _layers(self, node_lists: list[list[fx.Node]], choice: Choice, fill: Fill) -> nn.Module:
        """Every module and tensor that the nodes use, under its path in the source."""
        root, placed = Scope(), set()
        whole = {
            n: c for nodes in node_lists for n, c in kept_whole(nodes, self.channels, self.skeleton).items()
        }
        for node in (node for nodes in node_lists for node in nodes):
            if node in whole and whole[node].path not in placed:
                placed.add(whole[node].path)
                _place(root, whole[node].path, copy.deepcopy(self.skeleton.get_submodule(whole[node].path)))
            path = str(node.target)
            if node.op not in ("call_module", "get_attr") or path in placed:
                continue
            placed.add(path)
            if node.op == "call_module":
                _place(root, path, self._module(path, choice, fill))
            elif path.rpartition(".")[0] not in placed - {call.path for call in whole.values()}:
                shape = resolve(self.channels.tensors[path], choice.sizes)
                _place(root, path, fill(path, self._source_tensor(path), shape, 1), self._is_persistent(path))
        return root

    def _is_persistent(self, path: str) -> bool:
        owner, name = _owner(self.skeleton, path)
        return name in owner._buffers and name not in owner._non_persistent_buffers_set

    def _module(self, path: str, choice: Choice, fill: Fill) -> nn.Module:
        old = self.source.get_submodule(path)
        layer, groups = self.channels.layers.get(path), choice.groups.get(path, 1)
        module: Any = private_copy(old, "meta")
        shapes = dict(resolve(dict(layer.tensors), choice.sizes)) if layer else {}
        for name, value in layer.attributes.items() if layer else ():
            setattr(*_owner(module, name), resolve(value, choice.sizes))
        if groups > 1:
            outputs, inputs, *kernel = shapes["weight"]
            shapes["weight"] = (outputs, inputs // groups, *kernel)
            if isinstance(module, nn.Linear):
                with torch.device("meta"):
                    module = GroupedLinear(inputs, outputs, groups, module.bias is not None)
            module.groups = groups
        for name, tensor in tensors_of(old):
            owner, attribute = _owner(module, name)
            if layer and len(shapes[name]) != tensor.ndim:
                unflattened = tensor.detach().view(resolve(layer.tensors[name], {}))
                tensor = nn.Parameter(unflattened, tensor.requires_grad)
            shape = shapes.get(name, tuple(tensor.shape))
            setattr(owner, attribute, fill(f"{path}.{name}", tensor, shape, getattr(owner, "groups", 1)))
        if layer and layer.refresh and any(shapes[name] != tensor.shape for name, tensor in tensors_of(old)):
            layer.refresh(module, old)
        result: nn.Module = module
        return result


def copied(path: str, old: Tensor, shape: tuple[int, ...], groups: int) -> Tensor:
    """The `Fill` that keeps the source's values."""
    return old.detach().clone()


def share_tail(branches: list[Subnet], tail: list[fx.Node]) -> None:
    """Give all the branches the first one's layers for these nodes."""
    steps = branches[0].program(training=False)
    start = next(i for i, step in enumerate(steps) if (step.op, step.target) == (tail[0].op, tail[0].target))
    for branch in branches:
        branch.share_tail(start, branches[0])


def _owner(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    parent, _, name = path.rpartition(".")
    return module.get_submodule(parent), name


def _place(root: nn.Module, path: str, item: nn.Module | Tensor, persistent: bool = True) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if parent not in root._modules:
            root.add_module(parent, Scope())
        root = root.get_submodule(parent)
    if isinstance(item, nn.Module | nn.Parameter):
        setattr(root, name, item)
    else:
        root.register_buffer(name, item, persistent=persistent)
