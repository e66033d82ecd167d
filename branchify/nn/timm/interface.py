"""The methods that timm's models have, so that code written for them takes an ensemble.

An ensemble's features are those of its branches, side by side on the channel axis.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from branchify._utils.checks import MAX_CLASSES, check_count
from branchify._utils.dry_run import RunFailed, dry_run
from branchify._utils.introspect import first_weight
from branchify.core.answer import Answering
from branchify.core.info import forget_classes
from branchify.core.outputs import main_output
from branchify.errors import BranchifyError
from branchify.nn.heads import make_head
from branchify.nn.plan import Deviation, Plan
from branchify.nn.programs.subnet import Subnet
from branchify.nn.timm import branch_classifiers as classifier
from branchify.nn.timm.feature_maps import FeatureMaps, find_feature_maps

_RESET = "replaced by reset_classifier, after these costs were counted"
_POOLS = {
    "avg": (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d),
    "max": (nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d),
}


class TimmInterface(Answering):
    """The part of `Ensemble` that goes by timm's names."""

    trunk: nn.Module
    branches: nn.ModuleList
    head: nn.Module
    plan: Plan
    num_classes: int
    # What the source's own methods said, by its names for its parameters.
    _layer_numbers: tuple[dict[str, int], dict[str, int]] | None = None  # fine, then coarse
    _undecayed: tuple[str, ...] = ()
    _gives_maps = False  # after reset_classifier(0, "")

    def _finish(self, outputs: list[Any], batch: int, members: bool) -> Any:
        """The ensemble's result, from each branch's."""
        raise NotImplementedError

    @cached_property
    def num_features(self) -> int:
        """The channels of `forward_features`."""
        return sum(self._feature_maps[False]["widths"])

    @cached_property
    def head_hidden_size(self) -> int:
        """The channels of `forward_head(..., pre_logits=True)`."""
        return classifier.Classifiers(self._subnets(), self.head, self.num_classes).in_features

    def forward_features(self, x: Tensor) -> Tensor:
        """The branches' last feature maps, before any pooling: (B, num_features, ...)."""
        maps, shared = self._feature_maps[self.training], self.trunk(x)
        step = maps["step"]
        found = [branch.run_steps(range(step + 1), {0: shared}, [step])[0] for branch in self._subnets()]
        return torch.cat(found, maps["axis"])

    def forward_head(self, x: Tensor, pre_logits: bool = False, *, members: bool = False) -> Any:
        """The rest of `forward`. With `pre_logits`, what the classifiers read: (B, head_hidden_size)."""
        maps = self._feature_maps[self.training]
        self._check_features(x, maps)
        if self._gives_maps:
            return x
        start, batch_sizes = maps["step"] + 1, dict.fromkeys(maps["batch_sizes"], x.shape[0])
        # A head may work in place.
        given = [{start - 1: part.clone()} | batch_sizes for part in x.split(maps["widths"], maps["axis"])]
        if pre_logits or not self.num_classes:
            return self._pre_logits(start, given)
        outputs = [
            branch.run_steps(range(start, len(branch.program(self.training))), own)
            for branch, own in zip(self._subnets(), given, strict=True)
        ]
        return self._finish(outputs, x.shape[0], members)

    def get_classifier(self) -> nn.Module:
        """The branches' classifiers as one module, which turns pre-logits into the ensemble's logits."""
        if not self.num_classes:
            return nn.Identity()
        return classifier.Classifiers(self._subnets(), self.head, self.num_classes)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Give each branch a new classifier. With 0 classes the ensemble returns its pre-logits.

        Args:
            num_classes: The width of the main output. Other outputs stay as they are.
            global_pool: "avg" or "max" replaces the pooling. With 0 classes, "" leaves it out.
        """
        classes = check_count("num_classes", num_classes, MAX_CLASSES, least=0)
        paths, weight = classifier.classifier_paths(self._subnets()[0]), first_weight(self)
        gives_maps = not classes and (self._gives_maps if global_pool is None else global_pool == "")
        head = make_head(self.plan.head if classes else "mean", len(self.branches), classes)
        changes: dict[str, nn.Module] = {"head": head.to(weight.device, weight.dtype).train(self.training)}
        renewed = cache(partial(classifier.with_outputs, outputs=classes))  # a shared layer stays shared
        for index, branch in enumerate(self._subnets()):
            new = {path: renewed(branch.get_submodule(path)) for path in paths}
            if global_pool is not None and not gives_maps:
                new |= self._new_pool(branch, global_pool)
            changes |= {f"branches.{index}.{path}": layer for path, layer in new.items()}
        if gives_maps:
            self._feature_maps  # noqa: B018 (found now, since forward may be traced or compiled)

        with ExitStack() as undo:
            for path, module in changes.items():
                undo.callback(self.set_submodule, path, self.get_submodule(path))
                self.set_submodule(path, module)
            undo.callback(vars(self).update, num_classes=self.num_classes, _gives_maps=self._gives_maps)
            self.num_classes, self._gives_maps = classes, gives_maps
            self._require_classes(classes)
            undo.pop_all()
        forget_classes(self)
        notes = dict.fromkeys([*self.plan.deviations, *(Deviation(path, _RESET) for path in paths)])
        self.plan = replace(self.plan, deviations=tuple(notes), fit=None)

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """For layer-wise rate decay: a layer has its depth in the source, whichever branch holds it."""
        stages = {path: depth for depth, stage in enumerate(self.plan.stages) for path in stage.paths}
        numbers = self._layer_numbers[coarse] if self._layer_numbers else stages
        depths = {name.rpartition(".")[0]: depth for name, depth in numbers.items()} | numbers

        def depth_of(name: str) -> int:
            path = _path_in_source(name)
            while path and path not in depths:
                path = path.rpartition(".")[0]
            return depths[path] if path else max(depths.values())

        return depth_of

    def no_weight_decay(self) -> set[str]:
        """The parameters that the source exempts from weight decay, under their names here."""
        names = (name for name, _ in self.named_parameters())
        return {name for name in names if any(fnmatch(_path_in_source(name), p) for p in self._undecayed)}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Save memory in training by computing activations again in the backward pass."""
        for part in self.modules():
            if isinstance(part, Subnet):
                part.set_grad_checkpointing(enable)

    def _forward_without_classifier(self, x: Tensor) -> Tensor:
        if self._gives_maps:
            return self.forward_features(x)
        return self._pre_logits(0, [{0: self.trunk(x)}] * len(self.branches))

    @cached_property
    def _feature_maps(self) -> list[FeatureMaps]:
        return find_feature_maps(self, self.plan.input_size)

    def _subnets(self) -> list[Subnet]:
        branches: list[Any] = list(self.branches)
        return branches

    def _pre_logits(self, start: int, given: list[dict[int, Any]]) -> Tensor:
        first = self._subnets()[0]
        stop, wanted = classifier.classifier_input(first, self.training)
        inputs = [
            branch.run_steps(range(start, stop), own, [wanted])[0]
            for branch, own in zip(self._subnets(), given, strict=True)
        ]
        step = first.program(self.training)[stop]
        layer = first.get_submodule(str(step.target)) if step.op == "call_module" else None
        return classifier.side_by_side(inputs, classifier.is_conv(layer))

    def _check_features(self, x: object, maps: FeatureMaps) -> None:
        if maps["is_bypassed"]:
            raise BranchifyError(
                "The model's outputs need more than its last feature map, such as an earlier map or the "
                "input's size, so forward_head cannot give them. Call the ensemble itself."
            )
        if not isinstance(x, Tensor) or x.ndim < 2 or x.shape[maps["axis"]] != sum(maps["widths"]):
            got = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise BranchifyError(
                f"forward_head takes what forward_features gives, with {sum(maps['widths'])} channels on "
                f"axis {maps['axis']}; got {got}."
            )

    def _new_pool(self, branch: Subnet, kind: str) -> dict[str, nn.Module]:
        head = branch.program(False)[self._feature_maps[False]["step"] + 1 :]
        pools = {
            str(step.target): _POOLS[kind][rank](1)
            for step in (head if kind in _POOLS else ())
            for rank, classes in enumerate(zip(*_POOLS.values(), strict=True))
            if step.op == "call_module" and isinstance(branch.get_submodule(str(step.target)), classes)
        }
        if len(pools) != 1:
            raise BranchifyError(
                f"global_pool={kind!r} cannot be set: only an adaptive pooling layer can be changed, to "
                "'avg' or 'max', or left out with '' and 0 classes. Change the source, and transform it."
            )
        return dict(pools)

    def _require_classes(self, classes: int) -> None:
        """What follows a classifier may be sized for the old classes."""
        try:
            output = dry_run(self, self.plan.input_size, lambda copy, one: copy(torch.cat([one, one])))
        except RunFailed as failure:
            problem = str(failure)
        else:
            shape = main_output(output).shape
            if shape[:1] == (2,) and (classes in (0, 1) or classes in shape[1:]):
                return
            problem = f"two inputs give shape {tuple(shape)}"
        raise BranchifyError(
            f"The ensemble does not work with {classes} classes ({problem}), and is left as it was. "
            "Change the source's head, and transform that."
        )


def _path_in_source(name: str) -> str:
    """Empty for the head that combines the branches."""
    part, _, rest = name.partition(".")
    return {"trunk": rest, "branches": rest.partition(".")[2]}.get(part, "")
