"""From the start to the networks that a run trains, with all that they record."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from branchify._utils.introspect import private_copy
from branchify.core.classifier import classifier_layers
from branchify.core.info import ModelInfo
from branchify.core.norms import batch_norms
from branchify.core.seen import SeenImages
from branchify.core.task import Task
from branchify.data.digests import digests_of
from branchify.data.samples import Sample
from branchify.errors import BranchifyError
from branchify.files.saving import to_bytes
from branchify.nn.ensemble import Ensemble
from branchify.nn.heads import AttentionHead, LinearHead
from branchify.rewrite.options import check_options
from branchify.rewrite.pipeline import rewrite
from branchify.workflows.train.options import Branching, TrainingOptions
from branchify.workflows.train.setup.classes import fit_to_labels
from branchify.workflows.train.setup.prepare import Settings, Setup

_TOLERANCE = 0.02
_NORM_RENEWALS, _USUAL_MOMENTUM = 20, 0.1
_FEWEST_TO_FIT = 100  # images. With fewer, the fit generates its inputs
_FITTED_IMAGES = 1024
_PROBED_IMAGES, _PROBED_FOR_A_CLASS = 2048, 10


def choose_branching(options: TrainingOptions, setup: Setup, earlier: Settings) -> Branching:
    """`init` is None for a start that is an ensemble already."""
    given, start = options.branching, setup.start
    if isinstance(start.model, Ensemble):
        return _branching_of(start.model, options)
    chosen = replace(given, groups=given.groups or check_options().groups, head=given.head or "mean")
    if earlier:
        return replace(
            chosen, split=given.split or earlier.get("split"), init=given.init or earlier.get("init")
        )
    return replace(chosen, init=given.init or ("fit" if start.is_trained else "fresh"))


def _branching_of(ensemble: Ensemble, options: TrainingOptions) -> Branching:
    head = {LinearHead: "linear", AttentionHead: "attention"}.get(type(ensemble.head), "mean")
    branching = Branching(ensemble.plan.groups, ensemble.plan.split, None, head)
    for name, own in asdict(branching).items():
        if getattr(options.branching, name) not in (None, own):
            keyword = "n= and groups=" if name == "groups" else name
            raise BranchifyError(
                f"The model is an ensemble already, and keeps its branches. Leave out {keyword}."
            )
    if options.compare:
        raise BranchifyError(
            "The model is an ensemble, so there is no plain one to train. Leave out compare."
        )
    return branching


def fitted_start(setup: Setup, device: torch.device) -> nn.Module:
    """A copy of the start on the device. A new last layer is first fitted to the trained features."""
    model, scale = private_copy(setup.start.model, device), setup.target_scale
    if not setup.start.has_new_outputs:
        return model
    layers = classifier_layers(model, setup.preprocessing.input_size)
    if all(isinstance(layer, nn.Linear) for layer in layers) and not setup.dataset.has_masks:
        batches = setup.unaugmented(_probed_images(setup))
        as_target = scale.standardise if scale else setup.as_target
        fit_to_labels(model, layers, ((x, as_target(y)) for x, y in batches), Task(setup.task.kind))
    if scale:
        scale.fold_into(layers)
    return model


def _probed_images(setup: Setup) -> int:
    return max(_PROBED_IMAGES, _PROBED_FOR_A_CLASS * len(setup.dataset.classes))


def make_network(model: nn.Module, branching: Branching, setup: Setup, seed: int) -> Ensemble:
    """On the CPU, from what `fitted_start` gave."""
    size, fitted = setup.preprocessing.input_size, 0
    if not isinstance(model, Ensemble):
        model, fitted = _branched(model, branching, setup, seed)
    network = private_copy(model, "cpu")
    if setup.target_scale and (not setup.start.is_trained or branching.init == "fresh"):
        setup.target_scale.fold_into(classifier_layers(network, size))
    _quicken_norms(network, setup.recipe.steps(len(setup.train)))
    described(network, setup, _used_images(setup, fitted))
    to_bytes(network)  # a model that cannot be saved is refused now, not after an epoch
    return network


def _branched(model: nn.Module, branching: Branching, setup: Setup, seed: int) -> tuple[Ensemble, int]:
    """As `transform`, but where the branches follow the start from no split, training will make up for it.

    Also gives how many images were drawn for the fit.
    """
    size, has_enough = setup.preprocessing.input_size, len(setup.train) >= _FEWEST_TO_FIT
    options = check_options(**asdict(branching), input_size=size, tolerance=_TOLERANCE, seed=seed)
    if options.init == "fit" and options.is_source and not (has_enough and setup.recipe.epochs):
        options = replace(options, init="inherit")  # which is the start itself
    fitted = _FITTED_IMAGES if options.init == "fit" and has_enough else 0
    data = setup.unaugmented(fitted) if fitted else None
    return rewrite(model, replace(options, must_follow=False), data), fitted


def _used_images(setup: Setup, fitted: int) -> list[Sample]:
    """Without a step, a trained start owes something only to the images that a layer was fitted on."""
    if setup.recipe.epochs or not setup.start.is_trained:
        return setup.dataset.splits["train"]
    return setup.drawn(max(fitted, _probed_images(setup) if setup.start.has_new_outputs else 0))


def _quicken_norms(network: nn.Module, steps: int) -> None:
    """A momentum meant for long runs would leave the statistics of a short one far behind its weights."""
    for norm in batch_norms(network):
        if steps and norm.momentum:
            norm.momentum = max(norm.momentum, min(_NORM_RENEWALS / steps, _USUAL_MOMENTUM))


def described(network: Ensemble, setup: Setup, learned: list[Sample]) -> Ensemble:
    """Gives it what it takes to apply it, and the record of every image that it owes something to."""
    info, dataset, validation = ModelInfo.of(network), setup.dataset, setup.validation
    if learned and validation.may_be_learned:
        # What a record leaves of a folder that it knows counts as held out, and this may not be.
        learned = dataset.splits["train"] + validation.samples
    picks_snapshots = setup.cycles is not None and setup.cycles.window > 0
    teachers = [ModelInfo.of(setup.teacher.model)] if setup.teacher else []
    sources = [setup.start.seen, *teachers] if setup.start.is_trained else teachers
    own = ModelInfo(
        learned_from=SeenImages.of(digests_of(learned)),
        learned_more=not all(source.records_all_it_learned for source in sources),
        chosen_by=chosen_by_validation(setup).chosen_by if picks_snapshots else None,
    )
    info = info.having_seen(own, setup.start.seen, *teachers).with_changes(
        class_names=dataset.classes,
        preprocessing=setup.preprocessing,
        task=setup.task,
        label_columns=dataset.label_columns,
        mask_values=dataset.mask_values,
        ignored_value=dataset.ignored_value,
        pretrained_cfg=_timm_config(info.pretrained_cfg, setup),
        default_cfg=_timm_config(info.default_cfg, setup),
    )
    return info.attach_to(network)


def chosen_by_validation(setup: Setup) -> ModelInfo:
    """For a model that the validation labels picked. A promise that rested on them would be too hopeful."""
    return ModelInfo(chosen_by=SeenImages.of(digests_of(setup.validation.samples)))


def _timm_config(config: dict[str, Any] | None, setup: Setup) -> dict[str, Any] | None:
    """timm's own tools read this, so it must describe the model as it is now."""
    if config is None:
        return None
    kept = {key: value for key, value in config.items() if not key.startswith("test_")}
    images = setup.preprocessing.timm_arguments() | {"crop_mode": setup.preprocessing.crop_mode}
    return kept | images | {"num_classes": setup.outputs}
