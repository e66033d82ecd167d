"""An fx tracer that runs each operation on meta tensors as it records it, so that shapes are known."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.utils.hooks import RemovableHandle

from branchify._utils.introspect import tensors_of
from branchify.core.records import as_dicts
from branchify.errors import BranchifyError
from branchify.rewrite.trace.draws import NoFrozenDraws
from branchify.rewrite.trace.hooks import bound_to_source, hooks_sorted, originals_of, run_feature_hooks
from branchify.rewrite.trace.node_facts import (
    Call,
    DoesNotRun,
    Facts,
    Region,
    Untraceable,
    evaluate,
    facts,
    is_users,
    module_of,
    tensors_in,
)
from branchify.rewrite.trace.patches import (
    checkpoints_replaced_by,
    factories_recorded,
    show_values_to_builtins,
    stand_ins_taken_for_tensors,
)
from branchify.rewrite.trace.proxy import DataDependent, ValueProxy, nodes_of
from branchify.rewrite.trace.size_tests import Site
from branchify.rewrite.trace.state import stateless

_AUTOCAST = "its torch.autocast block is not kept; put autocast around the call of the ensemble"


class ValueTracer(fx.Tracer):
    """Traces `skeleton(example)`. An operation that fails is recorded too: it may turn out to be unused.

    A module that cannot be traced into is added to `opaque`, and recorded as one call.
    """

    proxy_buffer_attributes = True

    def __init__(
        self,
        source: nn.Module,
        example: Tensor,
        is_leaf: Callable[[nn.Module], bool],
        opaque: set[nn.Module],
        taken_as_unequal: frozenset[Site],
    ) -> None:
        super().__init__()
        self.taken_as_unequal = taken_as_unequal
        self.source, self.example, self.is_leaf, self.opaque = source, example, is_leaf, opaque
        self.calls: list[Call] = []  # those that are running
        self.regions: list[Region] = []  # in the order in which they ended
        self.traced_hooks: set[tuple[str, int]] = set()  # by their module's path and their key in it
        self.losses: dict[str, str] = {}  # by path, what a module does and its trace does not
        self.undo: list[Callable[[], None]] = []  # what puts back the attributes that forwards set
        self.output_classes: dict[str, type] = {}  # the dataclasses that the model returns
        self.nodes_made = 0
        self.evaluating = False
        self.thread = threading.get_ident()
        self.patches = ExitStack()

    def is_tracing(self) -> bool:
        """fx sends us the modules of every thread, and those that run inside a leaf."""
        return not self.evaluating and threading.get_ident() == self.thread

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        self.held = [tensor for _, tensor in tensors_of(root)]
        self.autocast_depth = _autocast_depth()
        with (
            self.patches,
            factories_recorded(),
            stand_ins_taken_for_tensors(),
            checkpoints_replaced_by(self._checkpointed),
            NoFrozenDraws(self.is_tracing),
            torch.enable_grad(),
        ):
            self.patches.callback(self._undo_since, 0)
            return super().trace(root)

    def _undo_since(self, count: int) -> None:
        while len(self.undo) > count:
            self.undo.pop()()

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        # Calling the model, not its forward, keeps its hooks and its other arguments' defaults.
        return self.root, [self.create_proxy("placeholder", "x", (), {})]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m is not self.root and (m in self.opaque or self.is_leaf(m))

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return ValueProxy(node, self)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, fx.Proxy]) -> Any:
        if not self.is_tracing():
            return attr_val
        # No cache: a read belongs to the module that makes it.
        return super().getattr(attr, attr_val, {})

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not self.is_tracing():
            return forward(*args, **kwargs)
        if self.submodule_paths is not None and m not in self.submodule_paths:
            self._refuse_if_in_source(m)
            # Made inside forward, like nn.ReLU()(x): it has no name to be called by.
            return m.forward(*args, **kwargs)
        call = Call(self.path_of_module(m), (*args, *kwargs.values()))
        callers, start, given = self.calls, self.nodes_made, nodes_of(call.args)
        is_leaf, ended = self.is_leaf_module(m, call.path), len(self.regions)
        self.calls, changes = [*callers, call], len(self.undo)
        try:
            if is_leaf:
                call.result = self.create_proxy("call_module", call.path, args, kwargs)
                run_feature_hooks(m, args, call.result)
            else:
                with self._inside(m, call.path):
                    call.result = forward(*args, **kwargs)
        except (DataDependent, DoesNotRun, BranchifyError):
            raise
        except Exception:
            if is_leaf or m is self.root:
                raise
            self._forget_since(start, call.path)
            self._undo_since(changes)
            del self.regions[ended:]
            self.opaque.add(m)
            self.calls = callers
            return self.call_module(m, forward, args, kwargs)
        self.calls = callers
        self.regions.append(Region(call.path, range(start, self.nodes_made), given, nodes_of(call.result)))
        return as_dicts(call.result, self.output_classes) if m is self.root else call.result

    def _refuse_if_in_source(self, module: nn.Module) -> None:
        """The ensemble would share its weights, and checking the trace would move its statistics."""
        for path, original in self.source.named_modules():
            if original is module and module.state_dict():
                raise BranchifyError(
                    f"{self.calls[-1].path or 'The model'} calls {path or 'the model'} through a global "
                    "name, which a copy cannot follow. Reach it through self, in a subclass's forward."
                )

    @contextmanager
    def _inside(self, module: nn.Module, path: str) -> Iterator[None]:
        def stored(name: str) -> None:
            self.losses[path] = (
                f"its forward stores self.{name}, and the ensemble does not; read it with a hook"
            )

        show_values_to_builtins(module, self.patches)
        with (
            hooks_sorted(module, self.graph, lambda key: self.traced_hooks.add((path, key))),
            stateless(module, stored, self.undo),
        ):
            yield

    def _forget_since(self, order: int, path: str) -> None:
        for node in reversed(self.graph.nodes):
            if facts(node).order >= order:
                self.graph.erase_node(node)
        self.losses = {at: loss for at, loss in self.losses.items() if not f"{at}.".startswith(f"{path}.")}

    @contextmanager
    def _checkpointed(self) -> Iterator[None]:
        start = self.nodes_made
        yield
        self.regions.append(Region(None, range(start, self.nodes_made)))

    def hook_gradient(self, tensor: fx.Proxy, hook: Callable[..., Any]) -> RemovableHandle:
        """Stands for `tensor.register_hook(hook)`."""
        mode, count = "train" if self.root.training else "eval", len(self.regions)
        path = f"{self.calls[-1].path}.{mode}_gradient_hook_{count}".lstrip(".")
        hook = bound_to_source(hook, originals_of(self.root, self.source))
        here = range(self.nodes_made, self.nodes_made)
        self.regions.append(Region(path, here, (tensor.node,), tensor.node, hook))
        return RemovableHandle(OrderedDict())

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **named: Any) -> Any:
        """Under `torch.no_grad` an operation is recorded with its inputs detached, which does the same."""
        has_weights = kind == "call_module" and list(self.root.get_submodule(target).parameters())
        if _is_in_no_grad_block() and not has_weights:
            with torch.enable_grad():
                args, kwargs = map_aggregate((args, kwargs), _detached)
                return super().create_proxy(kind, target, args, kwargs, *more, **named)
        return super().create_proxy(kind, target, args, kwargs, *more, **named)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, np.generic):
            return a.item()
        if isinstance(a, torch.device) and a.type == "meta":
            return self.current_device().node
        if isinstance(a, Tensor) and a.is_meta and not any(a is held for held in self.held):
            raise Untraceable("makes a constant on the device of its weights. Register it as a buffer")
        return super().create_arg(a)

    def current_device(self) -> fx.Proxy:
        """Stands for the device of the weights, which are on the meta device only while tracing."""
        nodes = (n for n in reversed(self.graph.nodes) if facts(n).reads_image)
        latest = next(node for node in nodes if isinstance(facts(node).value, Tensor))
        device: fx.Proxy = self.create_proxy("call_function", getattr, (self.proxy(latest), "device"), {})
        return device

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        sources = [facts(source) for source in node.all_input_nodes]
        reads_image = node.op == "placeholder" or any(source.reads_image for source in sources)
        known = node.meta["branchify"] = Facts(None, tuple(self.calls), reads_image, order=self.nodes_made)
        self.nodes_made += 1
        self._notice_autocast()
        given = [source.value for source in sources]
        known.value = next((value for value in given if isinstance(value, DoesNotRun)), None)
        if known.value is not None:
            return node
        versions = [(tensor, tensor._version) for tensor in tensors_in(given)]
        self.evaluating = True
        try:
            known.value = self._evaluate(node)
        except Exception as error:
            if node.op == "call_method" and node.target in ("item", "tolist", "numpy"):
                raise DataDependent from error
            known.value = DoesNotRun(known.path, error)
        finally:
            self.evaluating = False
        if not torch.is_grad_enabled() and tensors_in(known.value):
            raise Untraceable(
                "runs a layer under torch.no_grad, or uses an autograd.Function, whose effect on gradients a "
                "trace would lose. Freeze layers with requires_grad_(False)"
            )
        known.writes = [tensor for tensor, version in versions if tensor._version != version]
        return node

    def _notice_autocast(self) -> None:
        """Once, for the nearest module of the user's."""
        if _autocast_depth() > self.autocast_depth and _AUTOCAST not in self.losses.values():
            paths = (call.path for call in reversed(self.calls))
            path = next((path for path in paths if is_users(self.root.get_submodule(path))), None)
            if path is not None:
                self.losses[path] = _AUTOCAST

    def _evaluate(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            return self.example
        if node.op == "get_attr":
            return attrgetter(str(node.target))(self.root).to("meta")
        if node.op == "output":
            return None
        return evaluate(node, module_of(node, self.root))


def _is_in_no_grad_block() -> bool:
    """The forward of an autograd.Function has no gradients either, but also turns forward mode off."""
    return not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()


def _detached(value: Any) -> Any:
    is_tensor = isinstance(value, fx.Proxy) and isinstance(facts(value.node).value, Tensor)
    return value.detach() if is_tensor else value


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
