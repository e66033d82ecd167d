"""Compare the cost of two modules, in total and stage by stage."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from branchify._utils.checks import InputSize, check_input_size, check_tolerance
from branchify._utils.introspect import convs_of, first_weight, unwrap
from branchify.core.answer import Answering, wrong_kind
from branchify.core.info import ModelInfo, input_size_of
from branchify.cost.count import Count, count
from branchify.cost.figures import CostPair, Row
from branchify.cost.report import Report
from branchify.nn.ensemble import Ensemble
from branchify.nn.plan import Cost, Plan

UNSTAGED = "other"


def audit(
    model: nn.Module, ensemble: nn.Module, *, input_size: Sequence[int] | None = None, tolerance: float = 0.02
) -> Report:
    """Count the parameters and MACs of any two modules and compare them. Neither is changed.

    Args:
        model: The reference, usually the source of the ensemble.
        ensemble: The module whose cost should match.
        input_size: The shape of one input, such as (3, 224, 224). Defaults to the size that the ensemble
            was matched at, else to the one that either model records.
        tolerance: The relative gap allowed in parameters and in MACs.
    """
    model, ensemble, tolerance = unwrap(model), unwrap(ensemble), check_tolerance(tolerance)
    for module in (model, ensemble):
        if isinstance(module, Answering) and not convs_of(module):
            raise wrong_kind(module, "audit", "Audit the model that it was made from.")
    size = _recorded_size(model, ensemble) if input_size is None else check_input_size(input_size)
    source = count(model, size, "source")
    return _report(source, first_weight(model).element_size(), ensemble, size, tolerance)


def _recorded_size(model: nn.Module, ensemble: nn.Module) -> InputSize:
    plans = [module.plan for module in ensemble.modules() if isinstance(module, Ensemble)]
    info = ModelInfo.of(ensemble)
    return (
        info.input_size or plans[0].input_size  # the plan of a part has that part's size
        if plans
        else input_size_of(ensemble if info.preprocessing or info.input_size else model)
    )


def audit_against_plan(ensemble: Ensemble, tolerance: float) -> Report:
    """For an ensemble whose source is not at hand: its plan records what the source cost."""
    plan = ensemble.plan
    entries = [(stage.paths[0], stage.cost) for stage in plan.stages if stage.paths]
    unstaged = Cost(params=plan.source.params - sum(cost.params for _, cost in entries))
    source = Count(plan.source, (*entries, ("", unstaged)))
    value_size = first_weight(ensemble).element_size()
    return _report(source, value_size, ensemble, plan.input_size, check_tolerance(tolerance))


def _report(
    source: Count, source_value_size: int, ensemble: nn.Module, size: InputSize, tolerance: float
) -> Report:
    built = count(ensemble, size, "ensemble")
    plan = ensemble.plan if isinstance(ensemble, Ensemble) else None
    value_size = first_weight(ensemble).element_size()
    return Report(
        params=CostPair(source.total.params, built.total.params),
        macs=CostPair(source.total.macs, built.total.macs),
        activation_bytes=CostPair(
            source.total.activations * source_value_size, built.total.activations * value_size
        ),
        input_size=size,
        tolerance=tolerance,
        plan=plan,
        rows=tuple(_rows(plan, source, built)) if plan else (),
        bytes_per_value=value_size,
    )


def _rows(plan: Plan, source: Count, built: Count) -> Iterator[Row]:
    parts = ["trunk", *(f"branches.{index}" for index in range(plan.n))]
    costs = {"source": _by_stage(plan, source.entries, None)}
    entries = {part: _inside(part, built) for part in parts}
    in_tail = tuple(f"{layer.path}." for layer in (plan.tail.layers if plan.tail else ()))
    entries["tail"] = [one for part in parts[1:] for one in entries[part] if f"{one[0]}.".startswith(in_tail)]
    entries |= {part: [one for one in entries[part] if one not in entries["tail"]] for part in parts[1:]}
    costs |= {part: _by_stage(plan, own, part == "trunk") for part, own in entries.items()}
    for stage in plan.stages:
        yield Row(stage.name, "source", stage.layers, costs["source"][stage.name])
        for name, part in plan.parts_of(stage).items():
            yield Row(stage.name, name, tuple(part.layers_in(stage)), costs[name][stage.name])
    unstaged = {part: by_stage[UNSTAGED] for part, by_stage in costs.items()}
    unstaged["head"] = sum((cost for _, cost in _inside("head", built)), Cost())
    yield from (Row(UNSTAGED, part, (), cost) for part, cost in unstaged.items() if cost != Cost())


def _inside(part: str, whole: Count) -> list[tuple[str, Cost]]:
    return [
        (path[len(part) + 1 :], cost) for path, cost in whole.entries if f"{path}.".startswith(f"{part}.")
    ]


def _by_stage(plan: Plan, entries: Iterable[tuple[str, Cost]], shared: bool | None) -> dict[str, Cost]:
    stages = [stage for stage in plan.stages if shared in (None, stage.shared)]
    stage_of = {path: stage.name for stage in reversed(stages) for path in stage.paths}
    totals: dict[str, Cost] = defaultdict(Cost)
    running = stages[0].name
    for path, cost in entries:
        while path and path not in stage_of:
            path = path.rpartition(".")[0]
        if cost.params:
            totals[stage_of.get(path, UNSTAGED)] += cost
        elif cost.macs:
            # A functional operation belongs to the stage of the layer that ran before it.
            running = stage_of.get(path, running)
            totals[running] += cost
    return totals
