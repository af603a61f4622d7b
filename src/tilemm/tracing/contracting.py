"""einsum and tensordot, as products of views."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import FLOAT32, PRODUCT_TYPES, Kind, are_multiplied_as_they_are
from tilemm.ir.values import ArrayValue, as_number, multiply_matrices, nodes_of
from tilemm.tracing import arranging, gathering, operands, quantized, reducing

Letter = str | int  # the axes of an ellipsis are -1, -2 and so on, from its end
_ABSENT = ""  # a letter that no array has


class _Term(NamedTuple):
    """An array with a letter for each axis."""

    array: Any
    letters: tuple[Letter, ...]

    def size(self, letter: Letter) -> Any:
        return self.array.shape[self.letters.index(letter)]

    def arranged(self, letters: Sequence[Letter]) -> Any:
        """A view with these axes. One that the array lacks has size 1."""
        turned = arranging.permuted(self.array, [self.letters.index(one) for one in letters if one in self.letters])
        if len(letters) == len(self.letters):
            return turned
        return turned[tuple(slice(None) if one in self.letters else None for one in letters)]

    def summed(self, kept: Collection[Letter]) -> _Term:
        """Over all other letters."""
        axes = tuple(axis for axis, letter in enumerate(self.letters) if letter not in kept)
        if not axes:
            return self
        total, dtype = reducing.sum(self.array, axes), self.array.type_
        total = total.retyped(PRODUCT_TYPES[dtype]) if dtype.kind is Kind.FLOAT else total
        return _Term(total, tuple(letter for letter in self.letters if letter in kept))


def einsum(spec: str, *arrays: Any) -> Any:
    """The product of the arrays, summed over each letter that the result lacks, as in `numpy.einsum`."""
    if not isinstance(spec, str) or not arrays:
        raise TraceError(f'{user_place()}: einsum needs a string such as "ij,jk->ik", and then its arrays.')
    nodes_of("einsum", *arrays)
    inputs, output = _parsed(spec, arrays)
    return contract(arrays, inputs, output)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """Sums over a's last `axes` axes and b's first, or over the two lists of axes in that pair."""
    nodes_of("tensordot", a, b)
    if not isinstance(axes, tuple | list):
        if not 0 <= (count := operator.index(axes)) <= min(_ndim(a), _ndim(b)):
            raise ShapeError(
                f"{user_place()}: tensordot cannot sum {count} axes of arrays with {_ndim(a)} and {_ndim(b)}."
            )
        axes = range(-count, 0), range(count)
    sides = [side if isinstance(side, tuple | list | range) else [side] for side in axes]
    if len(sides) != 2 or len(sides[0]) != len(sides[1]):
        raise ShapeError(f"{user_place()}: tensordot's axes are {axes}. Give an int, or two lists of one length.")
    left, right = [*range(_ndim(a))], [*range(_ndim(a), _ndim(a) + _ndim(b))]
    for x, side in zip((a, b), sides, strict=True):
        if side:
            reducing.checked_axes(x, tuple(side))
    for one, other in zip(*sides, strict=True):
        if a.shape[one] != b.shape[other]:
            raise ShapeError(
                f"{user_place()}: {a.label} is {a.sizes} and {b.label} is {b.sizes}. "
                f"To be summed together, their axes {one} and {other} must have one size."
            )
        right[other] = left[one]
    return contract((a, b), (left, right), [letter for letter in left + right if (letter in left) != (letter in right)])


def contract(arrays: Sequence[Any], inputs: Sequence[Sequence[Letter]], output: Sequence[Letter]) -> Any:
    """einsum, with its letters in lists. A number is an operand with no axes."""
    numbers = [x for x in arrays if not isinstance(x, ArrayValue)]
    given = [_Term(x, tuple(own)) for x, own in zip(arrays, inputs, strict=True) if isinstance(x, ArrayValue)]
    if not given:
        return math.prod(numbers)
    terms = _without_broadcasts([_without_repeats(term) for term in given])
    terms = [_Term(x, term.letters) for x, term in zip(_alike(*(t.array for t in terms)), terms, strict=True)]
    common = max((term.array.type_ for term in terms), key=lambda dtype: (dtype.kind, dtype.size))
    while len(terms) > 1:
        first, second = _cheapest_pair(terms, output)
        a, b = terms[first], terms[second]
        rest = [term for number, term in enumerate(terms) if number not in (first, second)]
        kept = [*dict.fromkeys((*output, *(letter for term in rest for letter in term.letters)))]
        terms = [_multiplied(a.summed((*kept, *b.letters)), b.summed((*kept, *a.letters)), kept), *rest]
    result = terms[0].summed(output).arranged(output)
    if not common.is_inexact and any(letter not in output for term in given for letter in term.letters):
        result = result.converted(PRODUCT_TYPES.get(common, common))
    return math.prod(numbers, start=result)


# ---- The letters


def _ndim(x: Any) -> int:
    return 0 if as_number(x) is not None else getattr(x, "ndim", 0)


def _parsed(spec: str, arrays: Sequence[Any]) -> tuple[list[list[Letter]], list[Letter]]:
    left, arrow, right = spec.replace(" ", "").partition("->")
    texts, where = left.split(","), f"{user_place()}: einsum's {spec!r}"
    for text in (*texts, right):
        if not all(letter.isascii() and letter.isalpha() for letter in text.replace("...", "", 1)):
            raise ShapeError(f"{where} has {text!r}. Each part is letters, with one `...` at most.")
    if len(texts) != len(arrays):
        raise ShapeError(f"{where} describes {len(texts)} arrays, and it got {len(arrays)}.")
    inputs = [_letters(text, _ndim(x) - len(text.replace("...", ""))) for text, x in zip(texts, arrays, strict=True)]
    for text, letters, x in zip(texts, inputs, arrays, strict=True):
        if len(letters) != _ndim(x):
            raise ShapeError(f"{where} has {text!r} for an array with {_ndim(x)} axes. Give each axis one letter.")
    counts = Counter(letter for letters in inputs for letter in letters)
    if not arrow:
        right = "..." + "".join(sorted(one for one, count in counts.items() if count == 1 and isinstance(one, str)))
    output = _letters(right, sum(isinstance(letter, int) for letter in counts))
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ShapeError(f"{where} gives {right!r}. Name each of the result's axes once, by a letter of an operand.")
    return inputs, output


def _letters(text: str, unnamed: int) -> list[Letter]:
    before, ellipsis, after = text.partition("...")
    return [*before, *(range(-unnamed, 0) if ellipsis else ()), *after]


def _without_repeats(term: _Term) -> _Term:
    """A letter that occurs twice takes the diagonal."""
    x, letters = term
    for first, second in itertools.combinations(range(len(letters)), 2):
        if letters[first] == letters[second]:
            if x.shape[first] != x.shape[second]:
                raise ShapeError(
                    f"{user_place()}: {x.label} is {x.sizes}, and its axes {first} and {second} share a letter. "
                    "They must have one size."
                )
            others = [axis for axis in range(x.ndim) if axis not in (first, second)]
            diagonal = gathering.diagonal(arranging.permuted(x, [*others, first, second]))
            return _without_repeats(_Term(diagonal, tuple(letters[axis] for axis in (*others, first))))
    return term


def _without_broadcasts(terms: list[_Term]) -> list[_Term]:
    """An axis of size 1 is dropped where its letter has another size elsewhere."""
    owners: dict[Letter, _Term] = {}
    for term in terms:
        for letter in term.letters:
            owner = owners.setdefault(letter, term)
            if owner is term or owner.size(letter) == term.size(letter) or term.size(letter) == 1:
                continue
            if owner.size(letter) != 1:
                raise ShapeError(
                    f"{user_place()}: {owner.array.label} is {owner.array.sizes} and {term.array.label} is "
                    f"{term.array.sizes}. Their axes {owner.letters.index(letter)} and {term.letters.index(letter)} "
                    "go together, so they must have one size, or one of them size 1."
                )
            owners[letter] = term
    found = []
    for term in terms:
        kept = tuple(one for one in term.letters if owners[one] is term or owners[one].size(one) == term.size(one))
        key = tuple(slice(None) if letter in kept else 0 for letter in term.letters)
        found.append(term if kept == term.letters else _Term(term.array[key], kept))
    return found


def _cheapest_pair(terms: Sequence[_Term], output: Sequence[Letter]) -> tuple[int, int]:
    """That which takes the fewest multiplications, and then that with the smallest result."""
    sizes = {letter: size for term in terms for letter, size in zip(term.letters, term.array.sizes, strict=True)}

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        own = {letter for number in pair for letter in terms[number].letters}
        kept = set(output).union(*(term.letters for number, term in enumerate(terms) if number not in pair))
        return math.prod(sizes[letter] for letter in own), math.prod(sizes[letter] for letter in own & kept)

    return min(itertools.combinations(range(len(terms)), 2), key=cost)


# ---- Two operands


def _alike(*arrays: Any) -> Sequence[Any]:
    """In one type, unless a product takes them as they are, or is to refuse them as their library does."""
    common, scope = arrays[0].type_, arrays[0].scope
    if all(are_multiplied_as_they_are(common, x.type_) for x in arrays) or any(map(quantized.is_quantized, arrays)):
        return arrays
    short = next((x.type_ for x in arrays if x.type_.is_short_float), common)
    if not scope.dialect.autocast() and all(operands.may_be(scope, x.node, short) for x in arrays):
        return [x if x.type_ is FLOAT32 else x.converted(FLOAT32) for x in arrays]  # the library sees no mix
    for x in arrays:
        if x.type_ is not common and (common := scope.dialect.common_operand_type(common, x.type_)) is None:
            return arrays
    return [x if x.type_ is common else x.converted(common) for x in arrays]


def _multiplied(a: _Term, b: _Term, kept: Sequence[Letter]) -> _Term:
    """The result's axes are as near to the order of `kept` as a product can give them."""
    summed = [letter for letter in a.letters if letter not in kept]
    letters = tuple(letter for letter in kept if letter in (*a.letters, *b.letters))
    if not summed:
        return _Term(a.arranged(letters) * b.arranged(letters), letters)
    x, y = _alike(a.array, b.array)
    is_rowwise = set(a.letters) == set(b.letters)
    if is_rowwise and not x.type_.is_inexact:
        x, y = (one.converted(PRODUCT_TYPES.get(one.type_, one.type_)) for one in (x, y))
    a, b = _Term(x, a.letters), _Term(y, b.letters)
    if is_rowwise:
        return _Term(x * b.arranged(a.letters), a.letters).summed(kept)
    last = next(letter for letter in reversed(letters) if (letter in a.letters) != (letter in b.letters))
    return _product(b, a, letters) if last in a.letters and len(b.letters) > len(summed) else _product(a, b, letters)


def _product(a: _Term, b: _Term, letters: Sequence[Letter]) -> _Term:
    larger = max(a, b, key=lambda term: math.prod(term.array.sizes))
    summed = [letter for letter in larger.letters if letter not in letters]
    rows, columns = _matrix_axes(a, b, letters), _matrix_axes(b, a, letters)
    if len(b.letters) == len(summed) + len(columns):  # one matrix, for which a's leading axes are rows already
        rows = rows[-1:]
    batch = [letter for letter in letters if letter not in (*rows, *columns)]
    product = multiply_matrices(_matrices(a, batch, rows, summed), _matrices(b, batch, summed, columns))
    if len(rows) > 1 or len(columns) > 1:
        product = product.reshaped((*product.shape[:-2], *map(a.size, rows), *map(b.size, columns)))
    elif not rows or not columns:
        product = product[..., slice(None) if rows else 0, slice(None) if columns else 0]
    return _Term(product, (*batch, *rows, *columns))


def _matrix_axes(term: _Term, other: _Term, letters: Sequence[Letter]) -> Sequence[Letter]:
    """The last of its own axes, with those before it that merge without a copy. The others join the batch."""
    own = [letter for letter in letters if letter not in other.letters]
    if not own:
        return ()
    first = last = term.letters.index(own[-1])
    if arranging.keeps_order(term.array):
        while first and term.letters[first - 1] in own:
            first -= 1
    return term.letters[first : last + 1]


def _matrices(term: _Term, batch: Sequence[Letter], rows: Sequence[Letter], columns: Sequence[Letter]) -> Any:
    leading = [*itertools.dropwhile(lambda letter: letter not in term.letters, batch)]
    x = term.arranged([*leading, *(rows or [_ABSENT]), *(columns or [_ABSENT])])
    if len(rows) < 2 and len(columns) < 2:
        return x
    return x.reshaped((*x.shape[: len(leading)], *(math.prod(map(term.size, axes)) for axes in (rows, columns))))
