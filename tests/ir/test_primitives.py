"""Walks the table of primitives: each has every rule, and its rules agree with each other."""

from dataclasses import dataclass

import numpy as np
import pytest
from harness import integers

import tilemm as tm
from tilemm.autodiff.derivatives import pushforward
from tilemm.autodiff.passes import Gradient
from tilemm.frameworks import sharding
from tilemm.fusion import lowering
from tilemm.ir import primitives
from tilemm.ir.dtypes import FLOAT32, FLOAT64, INT64, resolve
from tilemm.ir.primitives import PRIMITIVES
from tilemm.ir.rules import Primitive
from tilemm.ir.shapes import infer_shapes
from tilemm.ir.stored import from_json, to_json
from tilemm.ir.subscripts import WHOLE
from tilemm.ir.values import Scope
from tilemm.options import Options
from tilemm.runtime.binding import ProgramBinder
from tilemm.runtime.dispatch import Dispatcher
from tilemm.testing.sampling import Sample

INDICES = integers(4, 6, dtype=np.int64)
SIZES, TOKEN_OF_ROW, ROWS_OF_TOKEN = map(np.int32, ([2, 0, 3], [[1], [0], [1], [2]], [[1, 4], [2, 0]]))
RULES = "accepts", "shape", "numpy", "derivative", "axis_maps"
# A primitive, its arguments and its type. An argument is a shape, a size, or indices.
EXAMPLES = [
    (primitives.Pointwise("multiply"), [(4, 6), (6,)], FLOAT64),
    (primitives.Convert(), [(4, 6)], FLOAT32),
    (primitives.Broadcast(), [(4, 1), (4, 6)], FLOAT64),
    (primitives.Detach(), [(4, 6)], FLOAT64),
    (primitives.Upstream(), [(4, 6)], FLOAT64),
    (primitives.Position(1), [(4, 6)], INT64),
    (primitives.Transpose((2, 0, 1)), [(2, 4, 6)], FLOAT64),
    (primitives.Index((1, None, WHOLE, (1, None, 2))), [(2, 4, 6)], FLOAT64),
    (primitives.Assemble(((WHOLE, (0, 2, None)), (WHOLE, 4))), [(4, 6), (4, 2), (4,)], FLOAT64),
    (primitives.Zeros(), [4, 6], FLOAT64),
    (primitives.Reshape(), [(2, 4, 6), 2, 3, -1], FLOAT64),
    (primitives.Take(1), [(4, 6, 2), INDICES[:, :, None]], FLOAT64),
    (primitives.Take(1), [(4, 6), INDICES[:, :1]], FLOAT64),
    (primitives.Scatter(), [(4, 6, 2), INDICES, 3], FLOAT64),
    (primitives.Matmul(), [(2, 4, 6), (6, 8)], FLOAT64),
    (primitives.Gram(), [(2, 4, 6), (2, 4, 8)], FLOAT64),
    (primitives.GroupedMatmul(), [(6, 4), (3, 4, 8), SIZES], FLOAT64),
    (primitives.GroupedGram(), [(6, 4), (6, 8), SIZES], FLOAT64),
    (primitives.Dispatch(), [(2, 6), TOKEN_OF_ROW, ROWS_OF_TOKEN], FLOAT64),
    (primitives.Combine(), [(4, 6), ROWS_OF_TOKEN, TOKEN_OF_ROW], FLOAT64),
    (primitives.Reduce("sum", (0, 2)), [(2, 4, 6)], FLOAT64),
]
each_example = pytest.mark.parametrize(("op", "shapes", "dtype"), EXAMPLES, ids=[op.name for op, *_ in EXAMPLES])


def missing_rules(kind):
    needed = RULES[:1] if issubclass(kind, primitives.Input) else RULES
    missing = [rule for rule in needed if getattr(kind, rule) is getattr(Primitive, rule)]
    return missing if kind in (*lowering.LOWERINGS, *lowering.LOWERED_ELSEWHERE) else [*missing, "lowering"]


def program_of(op, shapes, dtype):
    scope = Scope()
    args = tuple(
        scope.literal(x) if isinstance(x, int) else scope.array("x", resolve(x.dtype, "x"), x.shape)
        for x in arrays_of(shapes)
    )
    if not op.reads(args) and op.takes_sizes:
        scope.array("unused", FLOAT64, ())
    return scope.finish([scope.add(op, args, dtype)])


def run(program, *arrays, device="cpu"):
    arrays = tuple(x for x in arrays if not isinstance(x, int)) or (np.zeros(()),)
    return Dispatcher(ProgramBinder(from_json(to_json(program))), Options(device=device)).call(arrays, {}, None)


def arrays_of(shapes):
    return [integers(*x, dtype=np.float64, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(shapes)]


def array_shapes(shapes):
    return [x.shape for x in arrays_of(shapes) if not isinstance(x, int)] or [()]


@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_primitive_has_every_rule_and_an_example(name):
    """A custom gradient is by its nature not that of its values: see tracing/test_gradient_modes.py.

    A guess has a condition on its arguments: see autodiff/test_saved_softmax.py. So has a quantised array: see
    quant/test_primitive.py. The sort and the stand-in for one expert exist only in a mixture: see experts/.
    A top-k is not linear: see streams/test_topk.py.
    """
    assert missing_rules(PRIMITIVES[name]) == []
    assert name in {
        "array",
        "number",
        "literal",
        "size",
        "custom_gradient",
        "guessed",
        "dequantize",
        "sorted",
        "top",
        "one_expert",
        *(op.name for op, *_ in EXAMPLES),
    }


@each_example
@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_its_kernel_gives_its_numpy_meaning(op, shapes, dtype, device):
    arrays = arrays_of(shapes)
    (got,) = run(program_of(op, shapes, dtype), *arrays, device=device)
    np.testing.assert_array_equal(got, np.broadcast_to(op.numpy(*arrays), got.shape))


@each_example
def test_its_derivative_is_that_of_its_numpy_meaning(op, shapes, dtype):
    """Each example is linear in each argument, so a difference is exact."""
    arrays = arrays_of(shapes)
    floats = [number for number, shape in enumerate(shapes) if isinstance(shape, tuple)]
    gradient = Gradient(program_of(op, shapes, dtype), array_shapes(shapes), [], floats)
    flat = primitives.Detach | primitives.Upstream | primitives.Position | primitives.Zeros
    assert gradient.differentiable == [not isinstance(op, flat)]
    if not gradient.differentiable[0]:
        return
    returned = run(gradient.forward, *arrays)
    upstream = integers(*returned[0].shape, dtype=dtype.numpy, seed=9)
    program, gives = gradient.backward([True])
    inputs = gradient.backward_inputs([*arrays[: gradient.arrays], upstream, *returned[1:]])
    found = dict(zip(gives, run(program, *inputs), strict=True))
    for number in floats:
        step = integers(*shapes[number], dtype=np.float64, seed=7)
        moved = [array + step if i == number else array for i, array in enumerate(arrays)]
        change = op.numpy(*moved) - op.numpy(*arrays)
        assert (found.get(number, 0) * step).sum() == (upstream * change).sum()
        program, gives = pushforward(program_of(op, shapes, dtype), array_shapes(shapes), [], [number])
        assert (change == (run(program, *arrays, step)[0] if gives else 0)).all()


@each_example
def test_its_halves_along_a_mapped_axis_make_the_whole(op, shapes, dtype):
    arrays, shape = arrays_of(shapes), infer_shapes(program_of(op, shapes, dtype), array_shapes(shapes))[-1]
    maps, whole = op.axis_maps(shape, *map(np.shape, arrays)), np.broadcast_to(op.numpy(*arrays), shape)
    axes = set().union(*maps) - ({op.axis} if isinstance(op, primitives.Position) else set())
    assert axes or isinstance(op, primitives.Zeros)
    for axis in (axis for axis in axes if axis < 0 or shape[axis] > 1):
        halves = [np.split(x, 2, own[axis]) if axis in own else (x, x) for x, own in zip(arrays, maps, strict=True)]
        if isinstance(op, primitives.Reshape):  # each part has sizes of its own
            halves[1 + axis] = (shape[axis] // 2,) * 2
        first, second = (op.numpy(*args) for args in zip(*halves, strict=True))
        expected = [whole] if axis < 0 else np.split(whole, 2, axis)
        for got, wanted in zip([first + second] if axis < 0 else [first, second], expected, strict=True):
            np.testing.assert_array_equal(np.broadcast_to(got, wanted.shape), wanted)


@dataclass(frozen=True)
class Bare(Primitive):
    name = "bare"


@dataclass(frozen=True)
class Shaped(Bare):
    def shape(self, x):
        return x.shape


def test_a_missing_rule_is_found_and_nothing_guesses_it():
    assert missing_rules(Bare) == [*RULES, "lowering"]
    with pytest.raises(tm.TraceError, match="`bare` has no shape rule"):
        program_of(Bare(), [(4,)], FLOAT64)
    program = program_of(Shaped(), [(4,)], FLOAT64)
    for rule, use in [
        ("sharding rule", lambda: sharding.propagate(program.nodes, [(4,), (4,)], [(0,)], (2,))),
        ("sharding rule", lambda: Sample(program, [(4,)], ["m"])),
        ("derivative", lambda: Gradient(program, [(4,)], [], [0])),
        ("derivative", lambda: pushforward(program, [(4,)], [], [0])),
        ("lowering", lambda: Dispatcher(ProgramBinder(program), Options()).call((np.ones(4),), {}, None)),
    ]:
        with pytest.raises(tm.TraceError, match=f"`bare` has no {rule}"):
            use()


def test_a_size_can_be_a_node():
    traces = []

    @tm.fuse
    def function(x, n):
        traces.append(1)
        return x + x.scope.zeros((n * x.shape[0] + 1, 1), FLOAT64)

    for size, n in ((3, 2), (5, 2), (5, 3)):
        x = np.arange(float(size))
        np.testing.assert_array_equal(function(x, n), np.tile(x, (n * size + 1, 1)))
    assert len(traces) == 2
