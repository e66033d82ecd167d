import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from branchify.engines.kernels import OneDnn, usual_kernel
from branchify.engines.layer import Activation, Layer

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


@pytest.mark.parametrize(
    "kind", [lambda layer, _: usual_kernel(layer), pytest.param(OneDnn, marks=needs_onednn)]
)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("axis", "groups"), [(1, 2), (-1, 2), (-1, 1)])
def test_every_kernel_computes_the_layer(kind, activation, axis, groups):
    weight, bias, x = 3 * torch.randn(6, 8 // groups, 1, 1), torch.randn(6), torch.randn(2, 8, 5, 5)
    expected = ACTIVATIONS[activation](F.conv2d(x, weight, bias, groups=groups))
    layer = Layer(weight, bias, groups=groups, axis=axis, activation=activation)
    x = x.contiguous(memory_format=torch.channels_last).movedim(1, axis)
    kernel = kind(layer, (x[:1],))
    assert_close(kernel(x).movedim(axis, 1), expected, atol=1e-4, rtol=1e-4)
