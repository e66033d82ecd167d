"""Small trained classifiers of each kind, and early exits on a route of the test's choice."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

import branchify
from branchify.decide.exit_thresholds import fit_exits
from tests.support import Apply, small_net

SIZE, SMALLER = (3, 8, 8), (4, 4)
COLOURS = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]])


def source(classes=4, widths=(8, 24, 36)):
    return small_net(classes=classes, widths=widths)


def draw(count):
    """A class is a colour, under noise that leaves some images in doubt."""
    labels = torch.randint(len(COLOURS), (count,))
    colours = COLOURS[labels] + 0.3 * torch.randn(count, 3)
    return colours[..., None, None] + 0.2 * torch.randn(count, *SIZE), labels


def trained(model, steps=30, sides=(8, 4, 6)):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(steps):
        images, labels = draw(32)
        images = F.interpolate(images, sides[step % len(sides)], mode="bilinear")
        members = (
            model(images, members=True) if isinstance(model, branchify.Ensemble) else model(images)[None]
        )
        optimizer.zero_grad()
        sum(F.cross_entropy(logits.flatten(1), labels) for logits in members).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def branched(model, **options):
    return branchify.transform(model, input_size=SIZE, tolerance=0.1, init="fresh", **options)


def wrong_when_small():
    return Apply(lambda m, x: m.net(x) * (1 if x.shape[2] == SIZE[1] else -1), net=model_of("plain")).eval()


def of_one_size():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 4))


@cache
def model_of(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "stack":
            members = [
                trained(source()),
                trained(source(widths=(8, 8, 12))),
                trained(of_one_size(), sides=[8]),
            ]
            return branchify.Stack(members, torch.tensor([0.5, 0.3, 0.2])).eval()
        return trained(source() if kind == "plain" else branched(source()))


ROUTES = {"plain": (SMALLER, ()), "ensemble": (SMALLER, (2, 0, 1)), "stack": (SMALLER, (1, 2, 0))}


def answers_of_each_stage(model, images, smaller, order):
    """Worked out from the model alone."""
    is_stack = isinstance(model, branchify.Stack)
    answers = []
    if smaller:
        small = F.interpolate(images, smaller, mode="bilinear")
        answers.append(model.members[order[0]](small).log_softmax(1) if is_stack else model(small))
    for count in range(1, len(order)):
        ran = list(order[:count])
        members = model(images, members=True)[ran]
        if is_stack:
            weights = model.weights[ran] / model.weights[ran].sum()
            answers.append(torch.einsum("m,mbc->bc", weights, members.softmax(2)).log())
        else:
            answers.append(members.mean(0))
    return [*answers, model(images)]


def gap(logits):
    best, second, *_ = logits.sort(descending=True).values.unbind(-1)
    return best - second


def on_route(model, smaller, order, data=None):
    """With thresholds that let a fair share leave at each stage."""
    images, _ = draw(301)
    quick = fit_exits(model, data or [images[:8]], max_drop=0.02)
    quick.smaller, quick.order, quick.thresholds = smaller, order, ()
    in_doubt = torch.ones(len(images), dtype=torch.bool)
    for answer in answers_of_each_stage(model, images, smaller, order)[:-1]:
        quick.thresholds += (gap(answer)[in_doubt].quantile(0.6).item() + 1e-3,)
        in_doubt &= gap(answer) < quick.thresholds[-1]
    return quick


def by_stages_needed(quick):
    """Three images that leave at each stage."""
    images, _ = draw(300)
    counts = quick.stages_run(images)
    groups = [images[counts == count + 1][:3] for count in range(len(quick.stages()))]
    assert all(len(group) == 3 for group in groups)
    return groups
