"""NumPy's functions of each element that are no op of the table by that name. They also take plain numbers."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

from tilemm.errors import ShapeError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import FLOAT64, Kind
from tilemm.ir.values import ArrayValue, apply
from tilemm.tracing import arranging, functions, making
from tilemm.tracing.functions import where
from tilemm.tracing.numpy.table import NAMES, Array, Arrays, Scope, as_array, in_double_precision, named

NAMES.update({f"arc{name}": partial(apply, f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")})
NAMES.update(
    arctan2=partial(apply, "atan2"),
    fix=partial(apply, "trunc"),
    isinf=lambda x: abs(x) == math.inf,
    isfinite=lambda x: functions.abs(x) < math.inf,
    isposinf=lambda x: x == math.inf,
    isneginf=lambda x: x == -math.inf,
    signbit=lambda x: apply("copysign", 1.0, x) < 0,
    logical_xor=lambda x, y: (x != 0) ^ (y != 0),
    fmax=lambda x, y: where(x != x, y, where(y != y, x, functions.maximum(x, y))),
    fmin=lambda x, y: where(x != x, y, where(y != y, x, functions.minimum(x, y))),
    divmod=lambda x, y: (x // y, x % y),
    reciprocal=lambda x: 1 / x if x.type_.is_inexact else x**-1,
    real=lambda val: val.real,
    imag=lambda val: val.imag,
    iscomplexobj=functions.is_complex,
    isrealobj=lambda x: not functions.is_complex(x),
    iscomplex=lambda x: x.imag != 0,
    isreal=lambda x: x.imag == 0,
    # SciPy's ufuncs arrive by the same way.
    ndtr=partial(apply, "normal_cdf"),
    logit=lambda x: functions.log(x / (1 - x)),
    log_expit=lambda x: -functions.softplus(-x),
    entr=lambda x: where(x < 0, -math.inf, where(x == 0, 0, -x * functions.log(x))),
    xlogy=lambda x, y: where((x == 0) & (y == y), 0, x * functions.log(y)),
)


@named("deg2rad", "radians")
def radians(x: Any) -> Any:
    return x * (math.pi / 180)


@named("rad2deg", "degrees")
def degrees(x: Any) -> Any:
    return x * (180 / math.pi)


@named("angle")
def angle(z: Any, deg: bool = False) -> Any:
    return degrees(functions.angle(z)) if deg else functions.angle(z)


@named("conjugate")
def conjugate(x: Any) -> Any:
    return functions.conj(+x)


@named(".conj", ".conjugate")
def conjugate_method(x: Any) -> Any:
    return conjugate(x) if functions.is_complex(x) else x


@named("logaddexp")
def logaddexp(x: Any, y: Any) -> Any:
    # Equal infinities have no difference.
    return functions.maximum(x, y) + functions.softplus(-functions.abs(where(x == y, 0, x - y)))


@named("logaddexp2")
def logaddexp2(x: Any, y: Any) -> Any:
    smaller = functions.exp2(-functions.abs(where(x == y, 0, x - y)))
    return functions.maximum(x, y) + functions.log1p(smaller) / math.log(2)


@named("heaviside")
def heaviside(x: Any, at_zero: Any) -> Any:
    return where(x == 0, at_zero, functions.maximum(functions.sign(x * 1.0), 0))


@named("float_power")
def float_power(x: Any, y: Any) -> Any:
    base, exponent = (in_double_precision(one) if isinstance(one, ArrayValue) else one * 1.0 for one in (x, y))
    return base**exponent


@named("modf")
def modf(x: Any) -> Any:
    whole = apply("trunc", x * 1.0)
    return apply("copysign", where(x == whole, 0, x - whole), x), whole


@named("sinc")
def sinc(x: Any) -> Any:
    angle = where(x == 0, 1, x) * math.pi
    return where(x == 0, 1, functions.sin(angle) / angle)


@named("round", "around", ".round")
def around(a: Any, decimals: Any = 0) -> Any:
    digits = operator.index(decimals)
    if digits == 0 or (digits > 0 and not a.type_.is_inexact):
        return functions.round(a)
    if digits > 0:
        return functions.round(a * 10.0**digits) / 10.0**digits
    if not isinstance(a, ArrayValue):
        return round(a, digits)
    wide = a if a.type_.is_inexact else a.converted(FLOAT64)
    return (functions.round(wide / 10.0**-digits) * 10.0**-digits).converted(a.type_)


@named("nan_to_num")
def nan_to_num(x: Array, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.type_.kind is Kind.COMPLEX:
        parts = [nan_to_num(part, copy, nan, posinf, neginf) for part in (x.real, x.imag)]
        return apply("complex", *parts) if copy or x.is_scalar else x
    if x.type_.kind is not Kind.FLOAT:
        return arranging.copied(x) if copy else x
    import ml_dtypes  # which is slow to import

    largest = float(ml_dtypes.finfo(x.type_.numpy).max)
    # In its own type: a float16 that is held in float32 may be finite there only.
    held = x.converted(x.type_)
    finite = where(held == math.inf, largest if posinf is None else posinf, x)
    finite = where(x != x, nan, where(held == -math.inf, -largest if neginf is None else neginf, finite))
    if copy or x.is_scalar:
        return finite
    x.assign(finite)
    return x


@named("isclose")
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    b = b.converted(FLOAT64) if isinstance(b, ArrayValue) and not b.type_.is_inexact else b
    size = functions.abs(b)
    close = ((functions.abs(a - b) <= atol + rtol * size) & (size < math.inf)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


@named("select")
def select(condlist: Arrays, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or not condlist:
        raise ShapeError(f"{user_place()}: np.select got {len(condlist)} conditions and {len(choicelist)} choices.")
    # Numbers take their type from all the arrays, and not only from those that come after them.
    arrays = [choice for choice in (*choicelist, default) if isinstance(choice, ArrayValue)]
    chosen = default
    for x in arrays:
        chosen = functions.like(chosen, x)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        chosen = where(condition, choice, chosen)
    return chosen


@named("polyval")
def polyval(scope: Scope, p: Any, x: Any) -> Any:
    x = as_array(scope, x)
    total = making.full(scope, x.shape, 0, x.type_)
    for coefficient in p:
        total = total * x + coefficient
    return total
