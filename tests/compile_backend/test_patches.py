"""Convolutions over patches become products."""

import pytest
import torch
from differential import outcome
from rehearsal import Rehearsed
from torch.nn import functional as F


def whole_numbers(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


@pytest.mark.parametrize(
    ("convolve", "image", "window", "is_taken"),
    [
        (lambda x, w, b: F.conv2d(x, w, b, 4).flatten(2).mT * 2, (2, 3, 9, 14), (4, 4), True),
        (
            lambda x, w, b: F.conv3d(x, w, stride=(2, 1, 3), padding="valid").view(2, -1),
            (2, 1, 4, 2, 6),
            (2, 1, 3),
            True,
        ),
        (lambda x, w, b: F.conv1d(x, w, b, stride=2), (2, 3, 12), (4,), False),
        (lambda x, w, b: F.conv1d(x, w, b, 4, padding=1), (2, 3, 12), (4,), False),
        (lambda x, w, b: F.conv1d(x, w, b, 2, dilation=2), (2, 3, 12), (2,), False),
    ],
)
def test_values_gradients_and_strides_are_eagers(convolve, image, window, is_taken):
    weight, bias = whole_numbers(5, image[1], *window).requires_grad_(), whole_numbers(5).requires_grad_()
    args, compiled = (whole_numbers(*image), weight, bias), Rehearsed(convolve)
    torch.testing.assert_close(outcome(compiled, args), outcome(convolve, args), rtol=2**-7, atol=0.05)
    assert compiled(*args).stride() == convolve(*args).stride()
    assert bool(compiled.regions["Forward"]) == is_taken
