import pytest
import torch
import torch.nn.functional as F

from branchify._utils.meta_kernels import FastMeta

OPERATIONS = {
    "activation": F.silu,
    "in place": lambda x: x.add_(x[:, :, :1]),
    "broadcast into the first": lambda x: x * x[:1, :, :1, :1],
    "broadcast into the second": lambda x: x[:, :1] * x,
    "more axes": lambda x: x + x[None],
    "promotion": lambda x: x + x.double(),
    "strided": lambda x: x[:, ::2].relu(),
    "norm": lambda x: F.batch_norm(x, x.new_zeros(4), x.new_ones(4)),
    "pooling": lambda x: x.mean((2, 3), keepdim=True).flatten(1),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_shortcuts_agree_with_the_cpu(name, layout):
    x = torch.zeros(2, 4, 3, 5).contiguous(memory_format=layout)
    expected = OPERATIONS[name](x)
    with FastMeta():
        result = OPERATIONS[name](x.to("meta"))
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.is_contiguous() == expected.is_contiguous()


@pytest.mark.parametrize(
    "mismatch", [lambda x: x + x[:, :3], lambda x: F.batch_norm(x, x.new_zeros(3), x.new_ones(3))]
)
def test_wrong_widths_still_fail(mismatch):
    with FastMeta(), pytest.raises(RuntimeError):
        mismatch(torch.empty(2, 4, 3, 5, device="meta"))
