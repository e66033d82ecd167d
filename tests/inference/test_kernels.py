import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from branchify.inference.kernels import Kernel, Matmul, OneDnn
from branchify.inference.layer import Activation, Layer, side_by_side

ACTIVATIONS = {
    None: lambda y: y,
    Activation("relu"): F.relu,
    Activation("relu6"): F.relu6,
    Activation("silu"): F.silu,
    Activation("hardswish"): F.hardswish,
    Activation("leaky_relu", (0.3,)): lambda y: F.leaky_relu(y, 0.3),
    Activation("gelu", approximate="tanh"): lambda y: F.gelu(y, approximate="tanh"),
}
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("kind", [Kernel, Matmul, pytest.param(OneDnn, marks=needs_onednn)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("axis", [1, -1])
def test_every_kernel_computes_the_layer(kind, activation, axis):
    weight, bias, x = 3 * torch.randn(6, 4, 1, 1), torch.randn(6), torch.randn(2, 8, 5, 5)
    expected = ACTIVATIONS[activation](F.conv2d(x, weight, bias, groups=2))
    layer = Layer(weight, bias, groups=2, axis=axis, activation=activation)
    x = x.contiguous(memory_format=torch.channels_last).movedim(1, axis)
    kernel = kind(layer.ungrouped() if kind is Matmul else layer, (x[:1],))
    assert_close(kernel(x).movedim(axis, 1), expected, atol=1e-4, rtol=1e-4)


def test_layers_side_by_side_give_their_outputs_in_order():
    x, layers = (
        torch.randn(1, 6, 5, 5),
        [Layer(torch.randn(6, 6 // g, 3, 3), torch.randn(6), g) for g in (1, 2, 3)],
    )
    expected = torch.cat([F.conv2d(x, layer.weight, layer.bias, groups=layer.groups) for layer in layers], 1)
    assert_close(Kernel(side_by_side(layers))(x), expected, atol=1e-4, rtol=1e-4)
