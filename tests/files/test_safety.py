"""An altered file gives a model or a BranchifyError, and never gets to run what is not on the lists."""

import json
import warnings
from functools import reduce

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import branchify
from branchify import BranchifyError
from branchify.files import limits
from branchify.files.saving import to_bytes
from branchify.nn.programs import operations
from branchify.nn.programs.steps import Ref, Step
from branchify.nn.programs.subnet import Subnet
from tests.files.support import edit_metadata, edit_model
from tests.release.networks import tiny


@pytest.fixture(scope="module")
def content():
    return to_bytes(branchify.transform(tiny(), groups=(1, 2), input_size=(3, 16, 16), tolerance=0.2).eval())


@pytest.fixture
def path(content, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    return tmp_path / "model.safetensors"


def ref(step):
    return {"record": ["branchify.Ref", {"step": step}]}


def step(op, target, *args, **kwargs):
    return {"step": [op, target, list(args), kwargs]}


def layer(name, children=None, **attributes):
    return {"class": f"torch.nn.modules.{name}", "attributes": attributes, "children": children or {}}


def running(*steps, **children):
    """Makes these steps the trunk's whole program, after its input."""

    def alter(model):
        trunk = model["children"]["trunk"]
        program = [step("placeholder", "x"), *steps, step("output", "output", ref(len(steps)))]
        trunk["attributes"]["_eval_program"] = {"tuple": program}
        trunk["children"] |= children

    return alter


def holding(**attributes):
    return lambda model: model["attributes"].update(attributes)


def with_child(child):
    return lambda model: model["children"].update(extra=child)


def test_listed_steps_written_in_this_way_do_run(path):
    edit_model(path, running(step("call_method", "neg", ref(0)), step("call_function", "torch.relu", ref(1))))
    assert branchify.load(path).trunk(torch.tensor([-2.0, 3.0])).tolist() == [2, 0]


NUMPY = {"op": "call_method", "target": "numpy", "args": {"tuple": [ref(0)]}, "kwargs": {"dict": []}}
LOOK_ALIKE = "\N{FULLWIDTH LATIN SMALL LETTER F}orward"
UNLISTED = "not an allowed operation"


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (running(step("call_function", "builtins.print", "ran")), UNLISTED),
        (running(step("call_function", "torch.load", "x")), UNLISTED),
        (running(step("call_function", "torch.from_file", "x")), UNLISTED),
        (running(step("call_function", {"source": "builtins.print"}, "ran")), "needs builtins.print"),
        (running(step("call_function", "getattr", ref(0), "__class__")), UNLISTED),
        (running(step("call_function", "getattr", ref(0), ref(0))), UNLISTED),
        (running(step("call_function", "torch.relu", **{"input=print('ran'), x": 1})), UNLISTED),
        (running(step("call_method", "numpy", ref(0))), UNLISTED),
        (running(step("call_method", "split", "a b")), UNLISTED),
        (running(step("get_attr", "forward.__globals__")), UNLISTED),
        (
            running(
                step("call_module", 'a");print("ran'), **{'a");print("ran': layer("linear.Identity", a=1)}
            ),
            UNLISTED,
        ),
        (running(step("get_attr", LOOK_ALIKE), **{LOOK_ALIKE: layer("linear.Identity", a=1)}), UNLISTED),
        (running(step("placeholder", "y=print('ran')")), UNLISTED),
        (running({"record": ["branchify.Step", NUMPY]}), "damaged.*branchify.Step"),
        (running(ref(0)), "step 1 is a Ref"),
        (running(step("call_method", "neg", ref(-1))), "does not come before it"),
        (running(step("call_method", "add", ref(0), [{"callable": "torch.relu"}])), "passes a builtin"),
        (running(step("get_attr", "0"), step("call_method", "to", ref(1), "meta")), "a module as a value"),
        (with_child({"class": "pathlib.Path"}), "needs pathlib.Path"),
        (with_child({"class": "this.Module"}), "needs this.Module"),
        (with_child(layer("container.ParameterDict", a=1)), "needs torch.*ParameterDict"),
        (holding(act={"callable": "builtins.print"}), "not a value that a file may hold"),
        (holding(act={"callable": "timm.models.resnet.ResNet"}), "not a value that a file may hold"),
        (holding(forward={"callable": "torch.relu"}), "replaces forward"),
        (holding(_forward_hooks={"dict": []}), "replaces _forward_hooks"),
        (holding(_branchify_info={"dict": [["version", 99]]}), "cannot be loaded. A newer branchify"),
    ],
)
def test_a_file_cannot_name_code(path, alter, message, capsys):
    edit_model(path, alter)
    with pytest.raises(BranchifyError, match=rf"model\.safetensors .*{message}"):
        branchify.load(path)
    assert capsys.readouterr().out == ""


def test_an_upgrade_of_torch_allows_nothing_new(path, monkeypatch):
    monkeypatch.setattr(nn.functional, "brand_new", torch.relu, raising=False)
    assert "torch.nn.functional.brand_new" not in operations.functions.__wrapped__()
    added = type("BrandNew", (nn.Module,), {"__module__": "torch.nn.modules.linear"})
    monkeypatch.setattr(nn.modules.linear, "BrandNew", added, raising=False)
    edit_model(path, with_child(layer("linear.BrandNew", training=False)))
    with pytest.raises(BranchifyError, match=r"needs torch.*BrandNew"):
        branchify.load(path)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    steps = (Step("call_method", "tolist", (Ref(0),), {}), Step("output", "output", (Ref(1),), {}))
    program = (Step("placeholder", "x", (), {}), *steps)
    with pytest.raises(BranchifyError, match=r"cannot be saved: step 1 uses 'tolist'.*torch.fx.wrap"):
        branchify.save(Subnet(nn.Module(), program, program), tmp_path / "model.safetensors")


def doubling(model):
    """Each level uses the one before twice, so 40 small records stand for a million million modules."""
    model["children"]["level0"] = layer("linear.Identity", training=False)
    for level in range(40):
        twice = {name: {"same_as": f"level{level}"} for name in "ab"}
        model["children"][f"level{level + 1}"] = layer("container.Sequential", twice, training=False)


@pytest.mark.parametrize(
    ("alter", "what"),
    [
        (running(*[step("call_method", "neg", ref(0))] * limits.MAX_STEPS), "steps"),
        (running(step("call_function", "torch.zeros", [10**6, 10**6])), "values in a call"),
        (holding(deep=reduce(lambda inner, _: [inner], range(limits.MAX_DEPTH), [])), "levels"),
        (holding(num_classes=10**12), "classes"),
        (holding(preprocessing={"dict": [["input_size", [3, 10**6, 10**6]]]}), "values in its input"),
        (with_child(layer("rnn.LSTM", num_layers=10**9)), "layers"),
        (doubling, "modules"),
    ],
)
def test_huge_declarations_are_refused(path, alter, what):
    edit_model(path, alter)
    with pytest.raises(BranchifyError, match=f"has too many {what}"):
        branchify.load(path)


@pytest.mark.parametrize(("count", "what"), [(100_000, "levels"), (limits.MAX_CONTAINERS + 1, "lists")])
def test_a_huge_description_is_refused(path, count, what):
    edit_metadata(path, lambda metadata: metadata.update({"branchify.model": "[" * count}))
    with pytest.raises(BranchifyError, match=f"has too many {what}"):
        branchify.load(path)


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


TAGS = "tuple set size dict slice float torch device format step record partial callable same_as source"
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(TAGS.split()), inner, max_size=1)
    ),
    max_leaves=5,
)


def mutate(document, data):
    """Deletes a value, or replaces it with junk or with a copy of another."""
    places = list(places_in(document))
    (owner, key), (other, other_key) = (
        data.draw(st.randoms(use_true_random=True)).choice(places) for _ in "ab"
    )
    action = data.draw(st.sampled_from(["delete", "junk", "copy"]))
    if action == "delete":
        del owner[key]
    else:
        owner[key] = data.draw(JUNK) if action == "junk" else json.loads(json.dumps(other[other_key]))


@settings(max_examples=120)
@given(data=st.data())
def test_every_mutated_header_gives_a_model_or_our_error(content, tmp_path_factory, data):
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end], object_pairs_hook=lambda pairs: dict(sorted(pairs)))
    metadata = header["__metadata__"]
    model = json.loads(metadata["branchify.model"])
    parts = {"model": model, "trunk": model["children"]["trunk"], "header": header, "metadata": metadata}
    target = parts[data.draw(st.sampled_from(["model", "trunk", *parts]))]
    mutate(target, data)
    if target is not header and target is not metadata:
        metadata["branchify.model"] = json.dumps(model)
    text = json.dumps(header).encode()
    file = tmp_path_factory.getbasetemp() / "mutated.safetensors"
    file.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
    try:
        with warnings.catch_warnings(action="ignore"):
            assert isinstance(branchify.load(file), nn.Module)
    except BranchifyError as error:
        assert file.name in str(error)
