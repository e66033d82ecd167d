"""From any module to a checked function in the fastest engine: the step that `optimize` is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from statistics import median
from typing import Any, Literal, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor, nn

from branchify._utils.checks import check_choice
from branchify._utils.introspect import first_weight, own_tensors, private_copy
from branchify._utils.timing import take_turns
from branchify.core.norms import batch_norms
from branchify.engines import onnx_graph
from branchify.engines.capture import capture, ordinary_modes
from branchify.engines.checking import TOLERANCES, Reference, Runner
from branchify.engines.interface import Tensors
from branchify.engines.onnx_engines import OnnxRuntime, OpenVino
from branchify.engines.torch_engine import TorchEngine
from branchify.errors import BranchifyError, missing_extra, summarise
from branchify.nn.predictor import Predictor

T = TypeVar("T")
Engine = Literal["auto", "torch", "onnxruntime", "openvino"]
ENGINES = get_args(Engine)

_TF32_TOLERANCE = 5e-3  # on a GPU, torch's float32 convs keep ten bits of each factor
_RACE_SECONDS = 0.3


@dataclass(frozen=True)
class Settings:
    engine: str = "auto"
    dtype: torch.dtype | None = None
    compile: bool = False
    quantize: Callable[[bytes], bytes] | None = None  # from an ONNX graph to one in INT8


class Accelerated:
    """Called like the module, it gives what the module gives."""

    def __init__(self, reference: Reference, runners: dict[str, Runner], example: Tensors) -> None:
        self.milliseconds = _race(runners, example)  # of each engine, if there were several
        self.engine = min(runners, key=lambda name: self.milliseconds.get(name, 0))
        self.refusals: dict[str, str] = {}  # why the other engines could not run it
        self._run, self._dtypes = runners[self.engine], [x.dtype for x in example]
        self.module, self._structure = reference.module, reference.structure

    def __call__(self, *inputs: Tensor) -> Any:
        with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
            given = [x.to(dtype) for x, dtype in zip(inputs, self._dtypes, strict=True)]
            if any(map(_would_lose_nan, given)):
                return self._by_the_module(inputs)
            return self._structure.fill(self._run(*given))

    def _by_the_module(self, inputs: Tensors) -> Any:
        dtype = first_weight(self.module).dtype
        return self.module(*(x.to(dtype if x.is_floating_point() else x.dtype, copy=True) for x in inputs))


def _would_lose_nan(x: Tensor) -> bool:
    """The CPU engines' fused ReLU and pooling turn NaN into a number, and so into a confident answer."""
    if not x.is_cpu or not x.is_floating_point():
        return False
    if x.dtype == torch.float32:
        # Not in torch, whose threads would spin on afterwards and take the cores from the engine's.
        return not np.isfinite(x.detach().numpy()).all()
    return not x.sum(dtype=torch.promote_types(x.dtype, torch.float32)).isfinite()


def accelerate(module: nn.Module, example: Tensors, settings: Settings) -> Accelerated:
    """Each tensor of the example is an argument of the module, and has the batch as its first axis."""
    weight = first_weight(module)
    dtype = settings.dtype or weight.dtype
    if dtype not in TOLERANCES:
        raise BranchifyError(f"dtype must be one of {', '.join(map(str, TOLERANCES))}; got {dtype!r}.")
    with ordinary_modes(weight.device):
        reference = Reference(private_copy(module).eval(), example)
        engines = _engines_to_try(module, settings, dtype, example[0].device)
        given = _cast(example, dtype)
        program = capture(_cast_module(private_copy(reference.module), dtype), given)
        reference.cover(program)
        graph = cache(lambda: onnx_graph.to_onnx(program).SerializeToString())
        tolerance = max(TOLERANCES[dtype], TOLERANCES[weight.dtype], _TF32_TOLERANCE * given[0].is_cuda)
        if settings.quantize:
            # Only the floating-point graph can be held to a tolerance. The caller measures the other.
            checked = _started("onnxruntime", lambda: OnnxRuntime(graph()))
            reference.check(partial(_run_in, dtype, checked), tolerance, "graph to quantize")
            graph = cache(partial(settings.quantize, graph()))
        builders: dict[str, Callable[[], Runner]] = {
            "onnxruntime": lambda: OnnxRuntime(graph()),
            "openvino": lambda: OpenVino(graph(), len(given[0])),
            "torch": lambda: TorchEngine(program, given, settings.compile),
        }
        runners, errors = {}, {}
        for name in engines:
            try:
                run = _started(name, builders[name])
                if settings.quantize:
                    _started(name, partial(run, *given))
                else:
                    reference.check(partial(_run_in, dtype, run), tolerance, f"module optimized for {name}")
                runners[name] = run
            except BranchifyError as error:
                errors[name] = error
        if not runners:
            raise errors[engines[-1]]
        result = Accelerated(reference, runners, given)
    result.refusals = {name: str(error) for name, error in errors.items()}
    return result


def _engines_to_try(
    module: nn.Module, settings: Settings, dtype: torch.dtype, device: torch.device
) -> list[str]:
    """torch comes last, since it changes the layout of the program's weights."""
    engine = check_choice("engine", settings.engine, ENGINES)
    needs_torch = {
        "compile=True": settings.compile,
        f"a model on {device}": device.type != "cpu",
        str(dtype): dtype != torch.float32,
        "a model of more than 2 GB": not onnx_graph.fits_in_onnx(module),
    }
    obstacle = next((what for what, applies in needs_torch.items() if applies), None)
    if settings.quantize:
        if engine == "torch" or obstacle:
            raise BranchifyError(
                f"int8 runs in ONNX Runtime or OpenVINO, and not with {obstacle or 'torch'}. Leave one out."
            )
        onnx_graph.require_onnx("int8")
        if engine == "auto":
            return installed_onnx_engines()
    if engine == "torch" or (engine == "auto" and obstacle):
        return ["torch"]
    if obstacle:
        raise BranchifyError(f'engine="{engine}" does not take {obstacle}. Use engine="torch" for that.')
    if engine == "auto":
        return [*installed_onnx_engines(), "torch"]
    if engine not in installed_onnx_engines():
        raise missing_extra(f'engine="{engine}"', "openvino" if engine == "openvino" else "onnx")
    return [engine]


def installed_onnx_engines() -> list[str]:
    if not all(map(find_spec, onnx_graph.PACKAGES)):
        return []
    return [name for name in ("onnxruntime", "openvino") if find_spec(name)]


def _started(name: str, build: Callable[[], T]) -> T:
    try:
        return build()
    except BranchifyError:
        raise
    except Exception as error:
        raise BranchifyError(
            f"{name} cannot run the model ({summarise(error)}). Try another engine."
        ) from error


def _cast(inputs: Tensors, dtype: torch.dtype) -> Tensors:
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def _run_in(dtype: torch.dtype, run: Runner, *inputs: Tensor) -> Tensors:
    return tuple(run(*_cast(inputs, dtype)))


def _cast_module(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A variance can overflow a half, and a threshold would move. Both stay in float32."""
    kept = {*batch_norms(model), *(module for module in model.modules() if isinstance(module, Predictor))}
    for module in model.modules():
        target = torch.promote_types(dtype, torch.float32) if module in kept else dtype
        for _, tensor in own_tensors(module):
            tensor.data = tensor.data.to(target) if tensor.is_floating_point() else tensor.data
    return model


def _race(runners: dict[str, Runner], example: Tensors) -> dict[str, float]:
    if len(runners) == 1:
        return {}
    calls = {name: partial(run, *example) for name, run in runners.items()}
    times = take_turns(calls, example[0].device, _RACE_SECONDS)
    return {name: 1000 * median(seconds) for name, seconds in times.items()}
