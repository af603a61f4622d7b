"""einsum and tensordot, against NumPy's and torch's."""

import random

import numpy as np
import pytest
import torch
from differential import assert_as_plain
from harness import assert_exact, blank, families, integers

import tilemm as tm


def random_case(rng):
    """A spec with its operands' shapes. Letters repeat, sizes of 1 broadcast, and the result may be implicit."""
    sizes = {letter: rng.choice([1, 2, 3, 3, 4, 5]) for letter in "abcdeF"}
    batch, texts, shapes = rng.choice([(), (), (2,), (3, 2)]), [], []
    for _ in range(rng.choice([1, 2, 2, 2, 3, 4])):
        letters = (rng.choices if rng.random() < 0.2 else rng.sample)(list(sizes), k=rng.randrange(5))
        own = {letter: 1 if rng.random() < 0.07 else sizes[letter] for letter in letters}
        shape = [own[letter] for letter in letters]
        if batch and rng.random() < 0.7:
            place = rng.randint(0, len(letters))
            letters.insert(place, "...")
            shape[place:place] = [rng.choice([size, size, 1]) for size in batch[rng.randrange(len(batch)) :]]
        texts.append("".join(letters))
        shapes.append(shape)
    used = [letter for letter in sizes if any(letter in text for text in texts)]
    output = rng.sample(used, rng.randint(0, len(used)))
    output.insert(rng.randint(0, len(output)), "..." if batch else "")
    return ",".join(texts) + rng.choice(["", *["->" + "".join(output)] * 4]), shapes


def operands(shapes, dtype=np.float64):
    return [np.asarray(integers(*shape, dtype=dtype, seed=seed)) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("seed", range(4))
def test_random_specs(seed):
    rng = random.Random(seed)
    for _ in range(100):
        spec, shapes = random_case(rng)
        arrays = operands(shapes, rng.choice([np.float64, np.int32, np.int64]))
        got, expected = tm.einsum(spec, *arrays), np.einsum(spec, *arrays)
        assert got.dtype == expected.dtype, spec
        np.testing.assert_array_equal(got, expected, spec, strict=True)


def test_random_specs_have_torchs_gradients():
    rng = random.Random(9)
    for _ in range(60):
        spec, shapes = random_case(rng)
        tensors = [torch.tensor(x, requires_grad=True) for x in operands(shapes)]
        got, expected = (
            (result, *torch.autograd.grad(result.square().sum(), tensors))
            for result in (tm.einsum(spec, *tensors), torch.einsum(spec, *tensors))
        )
        torch.testing.assert_close(got, expected, rtol=0, atol=0, msg=spec)


def test_one_trace_serves_other_sizes_and_sees_a_new_broadcast():
    for shapes in ([(2, 3, 4), (2, 4, 5)], [(3, 2, 5), (3, 5, 1)], [(1, 2, 5), (3, 5, 2)], [(3, 2, 1), (3, 5, 2)]):
        arrays = operands(shapes)
        assert_exact(tm.einsum("bij,bjk->bik", *arrays), np.einsum("bij,bjk->bik", *arrays))


LAYERS = {
    "bsd,hdk->bhsk": [(2, 24, 32), (3, 32, 16)],
    "bsd,dhk->bshk": [(2, 24, 32), (32, 3, 16)],
    "bshk,hkd->bsd": [(2, 24, 3, 16), (3, 16, 32)],
    "bqhd,bkhd->bhqk": [(2, 24, 3, 16), (2, 40, 3, 16)],
    "bhqk,bkhd->bqhd": [(2, 3, 24, 40), (2, 40, 3, 16)],
    "bgrqd,bgkd->bgrqk": [(2, 2, 3, 8, 16), (2, 2, 24, 16)],
    "oi,bi->bo": [(24, 32), (40, 32)],
}


@pytest.mark.on("naive", "mma80", "wgmma")
@pytest.mark.parametrize("spec", LAYERS)
def test_layers_on_the_kernels(backend, spec):
    arrays = operands(LAYERS[spec], np.float16)
    assert_exact(backend.fuse(lambda a, b: tm.einsum(spec, a, b))(*arrays), np.einsum(spec, *operands(LAYERS[spec])))


@pytest.mark.parametrize("spec", LAYERS)
def test_a_layer_is_one_launch(spec):
    arrays = [blank(*(size * 8 for size in shape)) for shape in LAYERS[spec]]
    assert families(lambda a, b: tm.relu(tm.einsum(spec, a, b)), *arrays) == ["wgmma"]


def test_what_needs_no_product_has_none():
    for spec in ("ij,ij->i", "ij,ij->ji", "ij,ik->ijk"):
        assert "wgmma" not in families(lambda a, spec=spec: tm.einsum(spec, a, a), blank(256, 256))


def test_the_cheapest_pair_comes_first():
    text = tm.fuse(lambda a, b, v: tm.einsum("ij,jk,kl->il", a, b, v), device="emulator").explain(
        blank(512, 512), blank(512, 512), blank(512, 8)
    )
    assert ("512x8x512" in text or "8x512x512" in text) and "512x512x512" not in text


@pytest.mark.parametrize("spec", ["ij,kj->ik", "ij,ij->i"])
def test_types_are_those_of_a_product(spec):
    x = np.full((2, 300), 127, np.int8)
    assert (got := tm.einsum(spec, x, x)).dtype == np.int32 and (got == 300 * 127**2).all()
    assert (
        tm.einsum(spec, x.astype(np.int32) << 12, x.astype(np.int32), out_dtype="int64") == 300 * 127**2 << 12
    ).all()
    for dtype, result in (
        (tm.float16, tm.float16),
        (tm.float8_e4m3fn, tm.bfloat16),
        (np.int16, np.int16),
        (bool, bool),
    ):
        ones = np.ones((2, 4), dtype)
        assert (got := tm.einsum(spec, ones, ones)).dtype == result and (got == (1 if dtype is bool else 4)).all()
    assert tm.einsum(spec, np.ones((2, 4), np.float16), np.ones((2, 4), np.float32)).dtype == np.float32


def test_no_terms_sum_to_zero():
    assert_exact(tm.einsum("ijk,jkl", np.ones((2, 0, 3)), np.ones((0, 3, 4))), np.zeros((2, 4)))


def test_under_autocast_it_has_torchs_type():
    a, b = (torch.tensor(x, dtype=torch.float32) for x in operands([(3, 4), (4, 5)]))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(tm.einsum("ij,jk", a, b), torch.einsum("ij,jk", a, b))


@pytest.mark.parametrize("axes", [0, 1, 2, ([0, 2], [2, 1]), (1, 0)], ids=str)
def test_tensordot(axes):
    assert_as_plain(lambda a, b: np.tensordot(a, b, axes), *operands([(2, 3, 3), (3, 3, 2)]))


@pytest.mark.parametrize(
    ("spec", "shapes", "message"),
    [
        ("ij,jk", [(2, 3), (4, 2)], r"\(2, 3\).*\(4, 2\).*axes 1 and 0"),
        ("ii", [(2, 3)], "share a letter"),
        ("ij,j", [(2, 3)], "describes 2 arrays"),
        ("i", [(2, 3)], "one letter"),
        ("ijk...", [(2, 3)], "one letter"),
        ("ij->ii", [(2, 2)], "once"),
        ("ij->k", [(2, 2)], "letter of an operand"),
        ("i1", [(2, 2)], "Each part is letters"),
        ("...i...", [(2, 2)], "one `...` at most"),
    ],
)
def test_a_bad_spec_says_what_is_wrong(spec, shapes, message):
    with pytest.raises(tm.ShapeError, match=rf"test_contracting\.py:\d+.*{message}"):
        tm.einsum(spec, *operands(shapes))
