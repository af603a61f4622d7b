"""Seeded fuzzing of the two things that read text: the expression parser, and the loader of stored programs."""

import json
import random

import numpy as np
import pytest
from harness import integers

import tilemm as tm
from tilemm.expression import FUNCTIONS, Expression
from tilemm.frameworks.deferred import gradient_of
from tilemm.ir.stored import from_json, to_json
from tilemm.options import Options
from tilemm.plan import planner
from tilemm.plan.target import TYPICAL
from tilemm.runtime.binding import Binder, ProgramBinder
from tilemm.runtime.dispatch import Dispatcher

A, B = integers(4, 4, dtype=np.float64), integers(4, 4, dtype=np.float64, seed=1)
PIECES = [
    *("a", "b", "c", "a @ b", "0", "2", "-1", "9", "1e999", "1j", "'x'", "None", "True", "...", "inf", "int8"),
    *"+-*/@%&|^~<>()[],:.=\\#'\0\n{é\ud800",
    *("**", "//", "<<", "==", " if ", " not ", " for ", "lambda:", ":=", ".T", ".sum(", ".astype(", "axis="),
    *("[:, None]", "__import__(", ".__class__", "tm.", "9" * 60, *(f"{name}(" for name in FUNCTIONS)),
]  # fmt: skip


def random_maths(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "a", "b", "c", "2", "a.T", "b[0]", "a[:, 1:2]"])
    x, y = random_maths(rng, depth - 1), random_maths(rng, rng.randrange(depth))
    return rng.choice(
        [f"{x} + {y}", f"{x} - {y}", f"({x}) * {y}", f"-{x}", f"abs({x})", f"maximum({x}, {y})", f"(a - {x}) @ b"]
    )


def evaluate(text):
    return tm.fuse(Expression(text).function(["a", "b"], {"c": 3}))(A, B)


def test_expressions_mean_what_they_do_in_numpy():
    rng = random.Random(0)
    for _ in range(200):
        text = f"a + {random_maths(rng, 3)}"
        expected = eval(text, {"a": A, "b": B, "c": 3, "maximum": np.maximum})
        np.testing.assert_array_equal(evaluate(text), expected, text)


def test_any_text_is_evaluated_or_refused_in_one_line():
    rng, outcomes = random.Random(0), set()
    for _ in range(4000):
        text = rng.choice([random_maths(rng, 2), f"{rng.choice(list(FUNCTIONS))}(a, {rng.choice(PIECES)})", ""])
        for _ in range(rng.randrange(4)):
            place = rng.randint(0, len(text))
            text = text[:place] + rng.choice(PIECES) + text[place + rng.randrange(3) :]
        try:
            outcomes.add(type(evaluate(text)))
        except tm.Error as error:
            outcomes.add(type(error))
            assert len(str(error)) < 600, text
    assert {np.ndarray, tm.TraceError, tm.ShapeError, tm.DTypeError} <= outcomes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').system('true')", "not plain maths"),
        ("a.__class__", "not plain maths"),
        ("[a for a in b]", "not plain maths"),
        ("a @ b * 9 ** 9 ** 9", "128 bits"),
        ("a * (1 << 10 ** 9)", "128 bits"),
        ("a / (1 // 0)", "cannot be worked out"),
        ("(" * 1000 + "a" + ")" * 1000, "cannot be read|too deeply"),
        ("-" * 9000 + "a", "too deeply"),
        ("a" + "+b" * 2100, "2000 operations"),
        ("a" + " " * 10_000, "the limit is 10000"),
    ],
    ids=lambda value: value[:20],
)
def test_expressions_that_are_refused(text, message):
    with pytest.raises(tm.TraceError, match=message):
        evaluate(text)


def test_a_long_expression_needs_no_deep_recursion():
    np.testing.assert_array_equal(evaluate("a" + "+b" * 1900), A + 1900 * B)


def stored_programs():
    """A forward and a backward program, which between them have every kind of node, with their arguments."""

    def function(x, w, scale):
        z = tm.matmul(x, w.T, precision="tf32") * scale / x.shape[-1]
        z = tm.where(tm.col_index(z) < 3, z, 0.5)
        return tm.softmax(z[..., ::2] * z[..., 1::2]).astype(tm.float16).sum(axis=0) if scale > 0 else z

    args = integers(2, 3, 8, dtype=np.float32), integers(4, 8, dtype=np.float32)
    program = Binder(function).bind((*args, 2.0), {}, None, None).trace.program
    gradient = gradient_of(program, tuple(x.shape for x in args), (2.0,), (0, 1))
    results = Dispatcher(ProgramBinder(gradient.forward), Options()).call((*args, 2.0), {}, None)
    backward_args = (*args, results[0], *(results[number] for number in gradient.saved))
    return [(program, args), (gradient.backward([True]).program, backward_args)]


def places_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, list | dict):
            yield from places_in(item)


def test_a_damaged_program_runs_or_is_refused():
    rng, ran, refused, originals = random.Random(0), 0, 0, stored_programs()
    odd = [None, True, -1, 0, 1, 2, 3, 7, 1.5, 2**70, "", "nan", "hostile;", [], [[]], [0], [None, None, 0], {}]
    for _ in range(3000):
        program, args = rng.choice(originals)
        data = json.loads(to_json(program))
        places = list(places_in(data))
        (holder, key), (other, other_key) = rng.choices(places, k=2)
        alike = [found[at] for found, at in places if type(found[at]) is type(holder[key])]
        holder[key] = json.loads(json.dumps(rng.choice(rng.choice([odd, alike, alike, [other[other_key]]]))))
        text = json.dumps(data)
        try:
            binder = ProgramBinder(from_json(text[: rng.randrange(len(text))] if rng.random() < 0.02 else text))
            Dispatcher(binder, Options()).call((*args, 2.0), {}, None)
            bound = binder.bind((*args, 2.0), {}, None, None)
            if ran % 10 == 0:
                assert "hostile" not in planner.plan(bound.chain, bound.layouts, TYPICAL[80], Options()).source()
            ran += 1
        except (tm.Error, ZeroDivisionError):  # arithmetic on numbers has Python's meaning
            refused += 1
    assert min(ran, refused) > 300
