"""Early exit in an engine and in an ONNX file, in float32 and INT8."""

import json
from itertools import accumulate
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import branchify
from branchify import BranchifyError
from branchify.core.info import ModelInfo
from branchify.core.seen import digests_of_inputs
from branchify.decide.exit_thresholds import fit_exits
from branchify.engines.export import EXITS_KEY, noted_in
from branchify.engines.onnx_files import open_onnx
from tests.early_exit.support import (
    ROUTES,
    SMALLER,
    by_stages_needed,
    draw,
    model_of,
    on_route,
    source,
    wrong_when_small,
)
from tests.support import params_of, with_quick


def profiled(file, images, names=None):
    """The file's outputs, and the convs that ONNX Runtime ran for them."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(file.with_name("profile"))
    session = onnxruntime.InferenceSession(file, options)
    outputs = [*map(torch.tensor, session.run(names, {"images": images.numpy()}))]
    events = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_bytes())]
    return outputs, [event for event in events if "Conv" in event.get("op_name", "")]


def stored_values(graph):
    inner = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return sum(onnx.numpy_helper.to_array(each).size for each in graph.initializer) + sum(
        map(stored_values, inner)
    )


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        ("ensemble", "torch"),
        pytest.param("plain", "onnxruntime", marks=pytest.mark.zoo),
        pytest.param("stack", "openvino", marks=pytest.mark.zoo),
    ],
)
def test_an_engine_gives_the_same_answers_whichever_way_the_inputs_leave(kind, engine):
    pytest.importorskip(engine)
    quick = on_route(model_of(kind), *ROUTES[kind])
    easy, *_, hard = groups = by_stages_needed(quick)
    fast = branchify.optimize(quick, easy, engine=engine)
    assert fast.engine == engine
    for images in (easy, hard[:1], torch.cat(groups[::-1])):
        torch.testing.assert_close(fast(images), quick(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", with_quick(ROUTES, "plain"))
def test_a_calibrated_onnx_file_decides_the_same_and_skips_the_work(kind, tmp_path):
    quick, file = on_route(model_of(kind), *ROUTES[kind]), tmp_path / "quick.onnx"
    predictor = branchify.calibrate(quick, [draw(600)], risk=0.3)
    branchify.export(predictor, file)
    groups = by_stages_needed(quick)
    so_far = accumulate(sum(isinstance(m, nn.Conv2d) for m in stage.modules()) for stage in quick.stages())
    for count, convs in enumerate(so_far, 1):
        expected = predictor(images := torch.cat(groups[:count][::-1]))
        found, ran = profiled(file, images, expected._fields)
        torch.testing.assert_close(found, [*expected], atol=1e-3, rtol=1e-3)
        assert len(ran) == convs


def test_a_file_holds_each_weight_once_and_runs_it_as_fast_in_each_stage(tmp_path):
    quick, file = on_route(model_of("plain"), SMALLER, ()), tmp_path / "quick.onnx"
    branchify.export(quick, file)
    assert stored_values(onnx.load(file).graph) == pytest.approx(params_of(quick), rel=0.03)
    _, ran = profiled(file, by_stages_needed(quick)[1])
    kernels = [(conv["op_name"], len(conv["output_type_shape"]), conv["parameter_size"]) for conv in ran]
    assert kernels[:5] == kernels[5:]


@pytest.mark.parametrize("kind", with_quick(ROUTES, "plain"))
def test_int8_exits_are_fitted_on_the_graph_that_is_served(kind, tmp_path):
    model, file, (images, labels) = model_of(kind), tmp_path / "quick.onnx", draw(756)
    quick = on_route(model, *ROUTES[kind])
    before = quick.thresholds
    branchify.export(quick, file, int8=iter([(images, labels)]), max_drop=0.05)
    fitted, served = noted_in(file, EXITS_KEY), open_onnx(file)
    images, labels = images[256:], labels[256:]
    assert fitted["inputs"] == 500 and fitted["pays"] and quick.thresholds == before
    assert fitted["accuracy"] == (served(images).argmax(1) == labels).double().mean()
    assert all(ModelInfo.of(served).chosen_by.holds(digests_of_inputs(images)))

    _, ran = profiled(file, images)
    assert {conv["op_name"] for conv in ran} == {"QLinearConv"}
    rows = [next(iter(conv["output_type_shape"][0].values()))[0] for conv in ran]
    assert set(rows) == {round(500 * (1 - gone)) for gone in [0, *accumulate(fitted["exits"])]} - {0}
    assert stored_values(onnx.load(file).graph) < 1.2 * params_of(quick)


def test_int8_then_exits_then_calibration_in_an_engine():
    model, data, (images, labels) = model_of("plain"), [draw(400)], draw(300)
    fast = branchify.optimize(
        on_route(model, SMALLER, ()), images[:1], engine="onnxruntime", int8=data, max_drop=0.05
    )
    predictor = branchify.calibrate(fast, [(images, labels)], risk=0.3)
    assert predictor(images).label.equal(fast(images).argmax(1))
    assert (fast(images).argmax(1) == model(images).argmax(1)).double().mean() > 0.85
    with pytest.raises(BranchifyError, match="chose the model's weights or exits"):
        branchify.calibrate(fast, [tuple(part[200:] for part in data[0])])


@pytest.mark.zoo
def test_a_small_margin_between_large_logits_is_exported(tmp_path):
    torch.manual_seed(0)
    model, images = nn.Sequential(source(), nn.Linear(4, 4), nn.Linear(4, 4)).eval(), draw(20)[0]
    nn.init.constant_(model[-1].bias, 300)
    quick = fit_exits(model, [images])
    quick.smaller, quick.thresholds = SMALLER, (torch.inf,)
    branchify.export(quick, tmp_path / "quick.onnx")
    torch.testing.assert_close(open_onnx(tmp_path / "quick.onnx")(images), model(images))


@pytest.mark.zoo
def test_exits_that_do_not_pay_in_int8_are_left_out(tmp_path):
    quick, file = on_route(wrong_when_small(), SMALLER, ()), tmp_path / "quick.onnx"
    with pytest.warns(UserWarning, match="own path"):
        branchify.export(quick, file, int8=[draw(100)[0]], max_drop=1)
    assert len(profiled(file, draw(50)[0])[1]) == 5 and not noted_in(file, EXITS_KEY)["pays"]


def test_a_pt2_file_is_refused(tmp_path):
    with pytest.raises(BranchifyError, match="cannot skip"):
        branchify.export(on_route(model_of("plain"), SMALLER, ()), tmp_path / "quick.pt2")
