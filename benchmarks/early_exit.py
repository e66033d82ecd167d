"""Early exit: the accuracy, and the time in ONNX Runtime, of pretrained networks and of a stack of three.

    python -m benchmarks.early_exit accuracy DATA WORK [--only NAME] [--bf16]
    python -m benchmarks.early_exit times DATA WORK [--only NAME] [--bf16]

DATA holds imagenet/val, trashnet and clothing. WORK keeps the folds, the networks' outputs and the ONNX
files, so a second call is quick. The images are halved at random, and each half is scored with the exits that
the other half chose.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import timm
import torch
import typer
from torch import Tensor, nn

import branchify
from benchmarks import deploy_folds, record
from benchmarks.image_tensors import save
from branchify._utils.timing import ratio, take_turns
from branchify.core.batches import Batch
from branchify.core.preprocessing import Preprocessing
from branchify.core.running import AS_GIVEN, answers
from branchify.data.images import Images
from branchify.data.samples import Sample
from branchify.decide.exit_routes import Outputs, Route, Routes, macs_of
from branchify.decide.exit_thresholds import MAX_DROP, fit_to_outputs, outputs_on, without_exits
from branchify.engines.onnx_engines import OnnxRuntime
from branchify.metrics.intervals import paired_difference
from branchify.nn.early_exit import EarlyExit, margin, run_stages
from branchify.workflows.stack.members import open_members

RESULTS = record.RESULTS / "early-exit.json"
RESNET50, RESNET18 = "resnet50.a1_in1k", "resnet18.a1_in1k"
OTHERS = (
    RESNET18,
    "mobilenetv3_small_100.lamb_in1k",
    "convnext_atto.d2_in1k",
    "efficientnet_b0.ra_in1k",
    "densenet121.ra_in1k",
)
LOWER_SIDE = 192
UNLABELLED_DROP = 0.005
BATCH = 10


def cached(file: Path, compute: Callable[[], object]):
    if not file.exists():
        save(compute(), file)
    return torch.load(file)


@dataclass(frozen=True)
class Setup:
    data: Path
    work: Path
    bf16: bool  # for the outputs that are scored. The ONNX files are always float32


@dataclass(eq=False)
class Subject:
    """A model, its images, and what each stage that it offers answers to them."""

    name: str
    model: nn.Module
    images: Images
    setup: Setup

    def inputs(self, rows: Tensor) -> Tensor:
        return self.images.preprocessing.normalise(next(self.images.batches([rows]))[0])

    @cached_property
    def blank(self) -> EarlyExit:
        return without_exits(self.model, Batch(self.inputs(torch.arange(2))))

    @cached_property
    def routes(self) -> Routes:
        return Routes(self.blank, self.inputs(torch.arange(1)))

    @cached_property
    def macs(self) -> int:
        return macs_of([self.blank], self.inputs(torch.arange(1)))[0]

    @cached_property
    def seen(self) -> tuple[Outputs, list[int]]:
        def compute(batches: Iterator[Tensor]):
            outputs, _, digests = zip(*outputs_on(batches, self.blank, self.routes), strict=True)
            joined = {name: torch.cat([some[name] for some in outputs]) for name in outputs[0]}
            return joined, [*chain(*digests)]

        return self._kept("stages", compute)

    @cached_property
    def logits(self) -> Tensor:
        """Without the stages, for a control."""

        def compute(batches: Iterator[Tensor]):
            return torch.cat([answer.logits for _, answer in answers(self.model, batches, AS_GIVEN)])

        return self._kept("logits", compute)

    def _kept(self, what: str, compute: Callable[[Iterator[Tensor]], object]):
        def run():
            batches = self.images.normalised(BATCH)
            with torch.autocast("cpu", torch.bfloat16, enabled=self.setup.bf16):
                return compute(x.contiguous(memory_format=torch.channels_last) for x, _ in batches)

        return cached(self.setup.work / f"{self.name} {what}{' bf16' * self.setup.bf16}.pt", run)

    def fit(self, rows: Tensor, max_drop: float, labelled: bool) -> EarlyExit:
        outputs, digests = self.seen
        labels = self.images.labels[rows] if labelled else None
        seen = {name: each[rows] for name, each in outputs.items()}, labels, [digests[row] for row in rows]
        return fit_to_outputs(copy.copy(self.blank), self.routes, [seen], max_drop)

    def run(self, quick: EarlyExit, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The product's own routing, with stages that look their answers up."""
        tables = self.routes.answers(Route(quick.smaller, quick.order), self.seen[0])
        return run_stages(quick, [lambda r, t=table: (t[r], r) for table in tables], rows)

    def served(self, route: Route) -> list[Callable[[], object]]:
        """For each stage, a call of the route's ONNX file on an image that leaves there."""
        name = "-".join(map(str, [self.name, *(route.smaller or ()), *route.order]))
        file = self.setup.work / f"{name}.onnx"
        examples = cached(self.setup.work / f"{name} examples.pt", partial(self._export, route, file))
        run = OnnxRuntime(file)
        return [partial(run, example[None]) for example in examples]

    def _export(self, route: Route, file: Path) -> Tensor:
        if route == Route():
            branchify.export(self.model, file, input_size=self.images.preprocessing.input_size)
            return self.inputs(torch.arange(1))
        # A stage's time does not depend on the thresholds. These let some images leave at each.
        quick, every = copy.copy(self.blank), torch.arange(len(self.images))
        *early, _ = self.routes.answers(route, self.seen[0])
        thresholds = tuple(margin(table).quantile(0.7).item() for table in early)
        (quick.smaller, quick.order), quick.thresholds = route, thresholds
        branchify.export(quick, file)
        _, counts = self.run(quick, every)

        def example(count: int) -> Tensor:
            images = map(self.inputs, every[counts == count].split(1))
            return next(image for image in images if quick.stages_run(image) == count)

        return torch.cat([example(count + 1) for count in range(len(early) + 1)])


@dataclass(frozen=True)
class Arm:
    """A row of the table. Without `max_drop` it is the subject as it is."""

    title: str
    subject: Subject
    max_drop: float | None = None
    labelled: bool = True


@dataclass(frozen=True)
class Study:
    reference: Subject  # whose accuracy and labels the arms are held to
    unit: Subject  # whose time and MACs count as 1
    arms: list[Arm]


@cache
def pretrained(name: str, setup: Setup, side: int | None = None) -> Subject:
    model = timm.create_model(name, pretrained=True).eval().to(memory_format=torch.channels_last)
    own = Preprocessing(**timm.data.resolve_model_data_config(model))
    preprocessing = replace(own, input_size=(3, side, side)) if side else own
    images = images_in(setup.data / "imagenet" / "val", timm.data.ImageNetInfo().label_names(), preprocessing)
    return Subject(f"{name} at {side}" if side else name, model, images, setup)


def images_in(folder: Path, classes: list[str], preprocessing: Preprocessing) -> Images:
    files = sorted(file for file in folder.rglob("*") if file.parent.name in classes)
    return Images(
        [Sample(file.name, file.parent.name, file) for file in files], classes, preprocessing, False
    )


def behind(small: Subject, large: Subject) -> Subject:
    """A stack that is all the large network, and whose one route asks the small one first."""
    stack = branchify.Stack([small.model, large.model], torch.tensor([0.0, 1.0])).eval()
    both = Subject(f"{large.name} behind {small.name}", stack, large.images, large.setup)
    members = torch.stack([each.seen[0]["whole"] for each in (small, large)], 1)
    both.seen = {"members": members, "whole": members[:, 1].log_softmax(1)}, large.seen[1]
    both.routes.macs = {route: both.routes.macs[route] for route in (Route(), Route(None, (0, 1)))}
    return both


def study_of(name: str, setup: Setup) -> Study:
    if name in deploy_folds.SETS:
        return study_of_folds(name, setup)
    network = pretrained(name, setup)
    arms = [Arm("early exit", network, MAX_DROP)]
    if name == RESNET50:
        arms += [
            *(Arm("early exit", network, max_drop) for max_drop in (0.003, 0.005)),
            Arm("early exit without labels", network, UNLABELLED_DROP, labelled=False),
            Arm(f"control: {LOWER_SIDE} px alone", pretrained(name, setup, LOWER_SIDE)),
            Arm("control: ResNet-18 first", behind(pretrained(RESNET18, setup), network), MAX_DROP),
        ]
    return Study(network, network, arms)


def study_of_folds(photos: str, setup: Setup) -> Study:
    members = open_members(deploy_folds.folds(setup.data, setup.work, photos))
    info = members.info
    images = images_in(setup.work / photos / "aside", list(info.class_names), info.preprocessing)
    stack, first, average = (
        Subject(f"{photos} {name}", model.eval(), images, setup)
        for name, model in [
            ("stack", members.stack()),
            ("first fold", members.load(members.files[0])),
            ("average", members.average()),
        ]
    )
    first.logits, stack.logits = stack.seen[0]["members"][:, 0], stack.seen[0]["whole"]
    arms = [
        Arm("the stack", stack),
        Arm("early exit", stack, MAX_DROP),
        Arm("early exit without labels", stack, UNLABELLED_DROP, labelled=False),
        Arm("control: one member", first),
        Arm("control: averaged weights", average),
    ]
    return Study(stack, first, arms)


def halves(arm: Arm) -> Iterator[tuple[Tensor, Tensor, record.Row]]:
    """Rows, their predicted classes, and the route that they took, with how many left at each stage."""
    subject = arm.subject
    order = torch.randperm(len(subject.images), generator=torch.Generator().manual_seed(0))
    if arm.max_drop is None:
        whole = {
            "smaller": None,
            "order": [],
            "stages": ["the whole model"],
            "left": [len(order)],
            "macs": [1],
        }
        yield order, subject.logits[order].argmax(1), whole
        return
    for choosing, scored in (order.chunk(2), order.chunk(2)[::-1]):
        quick = subject.fit(choosing, arm.max_drop, arm.labelled)
        route = Route(quick.smaller, quick.order)
        logits, counts = subject.run(quick, scored)
        taken = {
            "stages": quick.fitted["stages"],
            "left": (counts - 1).bincount(minlength=len(quick.thresholds) + 1).tolist(),
            "macs": subject.routes.macs[route],
            "is_bound": quick.fitted["is_bound"],
        }
        yield scored, logits.argmax(1), route._asdict() | taken


def scores(arm: Arm, study: Study) -> record.Row:
    rows, predicted, routes = zip(*halves(arm), strict=True)
    rows, predicted = torch.cat(rows), torch.cat(predicted)
    labels, reference = arm.subject.images.labels[rows], study.reference.seen[0]["whole"][rows].argmax(1)
    change = paired_difference(predicted == labels, reference == labels)
    macs = np.average([each for route in routes for each in route["macs"]], weights=left_in(routes))
    return {
        "images": len(rows),
        "bf16": arm.subject.setup.bf16,
        "accuracy": change.first,
        "reference_accuracy": change.second,
        "interval": change.interval,
        "agreement": (predicted == reference).double().mean().item(),
        "macs": macs * arm.subject.macs / study.unit.macs,
        "routes": routes,
    }


def left_in(routes: list[record.Row]) -> list[int]:
    return [count for route in routes for count in route["left"]]


def times_of(arm: Arm, study: Study, routes: list[record.Row], seconds: float) -> record.Row:
    """Each stage is timed in turns with the unit, and weighed by the scored images that left there."""
    taken = [Route(route["smaller"] and tuple(route["smaller"]), tuple(route["order"])) for route in routes]
    if arm.subject is study.unit and set(taken) == {Route()}:
        return {"time": 1.0, "slowest": 1.0}
    served = {route: arm.subject.served(route) for route in set(taken)}
    calls = {(route, stage): call for route in served for stage, call in enumerate(served[route])}
    times = take_turns({"unit": study.unit.served(Route())[0]} | calls, torch.device("cpu"), seconds, 9)
    ratios = [
        ratio(times[route, stage], times["unit"]) for route in taken for stage in range(len(served[route]))
    ]
    median, low, high = (
        np.repeat([getattr(each, name) for each in ratios], left_in(routes))
        for name in ("median", "low", "high")
    )
    return {
        "time": median.mean(),
        "time_quartiles": [low.mean(), high.mean()],
        "slowest": np.sort(median)[-len(median) // 20 :].mean(),
        "unit_ms": 1000 * np.median(times["unit"]),
    }


def update(setup: Setup, only: list[str] | None, measure: Callable[..., record.Row]) -> None:
    torch.set_num_threads(1)
    setup.work.mkdir(parents=True, exist_ok=True)
    for name in only or (RESNET50, *deploy_folds.SETS, *OTHERS):
        study = study_of(name, setup)
        for arm in study.arms:
            rows = record.read(RESULTS) if RESULTS.exists() else []
            label = {"model": name, "arm": arm.title, "max_drop": arm.max_drop}
            old = record.find(rows, label)
            new = record.rounded(label | measure(arm, study, old))
            new.pop("environment", None)
            rows = [new if row is old else row for row in rows] if old else [*rows, new]
            record.write(RESULTS, record.environment("onnxruntime"), rows)
            print(new, flush=True)


app = typer.Typer()


@app.command()
def accuracy(data: Path, work: Path, only: list[str] | None = None, bf16: bool = False) -> None:
    """`bf16` is several times quicker on a CPU that has it."""
    update(Setup(data, work, bf16), only, lambda arm, study, _: scores(arm, study))


@app.command()
def times(
    data: Path, work: Path, only: list[str] | None = None, bf16: bool = False, seconds: float = 3
) -> None:
    """After `accuracy`, with the same `bf16`, on a quiet machine. `seconds` are for each row."""

    def timed(arm: Arm, study: Study, old: record.Row | None) -> record.Row:
        row = old or scores(arm, study)
        return row | times_of(arm, study, row["routes"], seconds)

    scored = dict.fromkeys(row["model"] for row in record.read(RESULTS))
    update(Setup(data, work, bf16), only or list(scored), timed)


if __name__ == "__main__":
    app()
