"""The scope in which a user's function is traced: its limits, its library's modes, and what it writes."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tilemm.errors import TraceError
from tilemm.ir.builder import user_frame, user_place
from tilemm.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64, DType, Kind
from tilemm.ir.graph import MAX_OPERATIONS
from tilemm.ir.ops import OPS, Rule
from tilemm.ir.primitives import Array, Convert, Detach, Index, Input, Literal, Reduce, Size
from tilemm.ir.rules import Primitive
from tilemm.ir.values import Scope, apply
from tilemm.tracing import operands, quantized
from tilemm.tracing.bytecode import current_line
from tilemm.tracing.dialect import Dialect, Library
from tilemm.tracing.memory import Storage
from tilemm.tracing.numpy.made import MadeArrays
from tilemm.tracing.numpy.table import as_array
from tilemm.tracing.stand_ins import ArrayStandIn, NumberStandIn
from tilemm.tracing.watches import Watch

_MAX_NODES = 8 * MAX_OPERATIONS  # with those that count as no operation
_MAX_SLOTS = 64  # so that they fit a kernel's parameters beside its arrays


class TracingScope(Scope):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__()
        self.dialect = dialect
        self.precision: str | None = None  # of the fused function that is being inlined
        self.numbers_can_change = False  # whether a later trace may find other numbers outside the function
        self.worked_out: list[float] = []  # the plain numbers that the function's text does not spell out
        self.enables_gradients = False  # although the call was made without
        self.pauses_gradients = False  # for a value that is used later
        self.untracked_writes = 0
        self.made_untracked: list[ArrayStandIn] = []
        self.written: dict[int, set[int]] = {}  # the arguments that it writes, each with those that it reads later
        self.seed: int | None = None  # an array after the arguments
        self.operands_of: dict[int, tuple[int, int]] = {}  # each product's, in their common type
        self.made = MadeArrays(self, dialect.library is Library.NUMPY)
        self.watches: list[Watch] = []  # on settings of the library that the trace has used
        self.replaced_a_maker = False  # a function of the library gave a traced array, where it got none
        self._began_tracked = dialect.tracks_gradients()
        self._matrices: set[int] = set()
        self._slots: dict[object, int] = {}
        self._operations, self._counting, self._draws = 0, True, 0

    def wrap(self, node: int) -> Any:
        return (NumberStandIn if node in self.values else self.dialect.stand_in_class or ArrayStandIn)(self, node)

    def argument(self, name: str, dtype: DType, shape: tuple[int, ...], kind: type | None) -> ArrayStandIn:
        node = self.array(name, dtype, shape)
        stand_in: ArrayStandIn = self.wrap(node)
        stand_in.become(node)
        stand_in.claimed_class, stand_in.memory.storage.argument = kind, len(self._array_shapes) - 1
        if kind and issubclass(kind, np.matrix):
            self._matrices.add(node)
        return stand_in

    def draw_key(self) -> Any:
        """A new key for random numbers. All come from one seed, which each call gets from its library's generator."""
        if self.seed is None:
            self.seed = self.array("the seed", INT64, ())
        self._draws += 1
        return apply("mix", self.wrap(self.seed) + self.wrap(self.literal(self._draws)))

    # ---- Nodes

    def add(self, op: Primitive, args: tuple[int, ...], dtype: DType, name: str = "") -> int:
        known = len(self.nodes)
        position = super().add(op, args, dtype, name)
        self.made.note(position)
        if position == known and self._counting and not isinstance(op, Input | Literal | Size | Convert):
            self._operations += 1
        if self._operations > MAX_OPERATIONS or len(self.nodes) > _MAX_NODES:
            raise TraceError(
                f"{user_place()}: a fused function can have {MAX_OPERATIONS} operations. Split it into several."
            )
        self.enables_gradients |= not self._began_tracked and self.dialect.tracks_gradients()
        if self.nodes[position].ndim and not self._matrices.isdisjoint(args):
            if isinstance(op, Index) and self.nodes[position].ndim == 1:
                self.refuse_matrices("a row, a column or a reduction", *args)
            self._matrices.add(position)
        return position

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """For nodes that the user did not write."""
        before, self._counting = self._counting, False
        try:
            yield
        finally:
            self._counting = before

    def constant(self, value: float) -> int:
        """One that was worked out from something that can change is not compiled in, so that a new one is cheap."""
        if _is_spelled_out(value):
            return self.literal(value)
        self.worked_out.append(value)  # which also keeps its id its own
        if value == -math.inf:  # a mask's, which the planner must see
            return self.literal(value)
        key = id(value) if type(value) is float else repr(value)
        if not (self.numbers_can_change or self._guards) or (len(self._slots) == _MAX_SLOTS and key not in self._slots):
            return self.literal(value)
        return self.literal(value, self._slots.setdefault(key, len(self._slots)))

    def from_list(self, values: Sequence[Any]) -> int | None:
        return as_array(self, values).node if self.dialect.library is Library.NUMPY else None

    def pointwise(self, function: str, *args: int) -> int:
        if self.dialect.library is Library.TORCH and (OPS[function].rule is Rule.COMPARE or "clamp" in function):
            args = self._with_rounded_scalars(args)
        return super().pointwise(function, *self.made.pointwise_arguments(function, args))

    def _with_rounded_scalars(self, args: tuple[int, ...]) -> tuple[int, ...]:
        """torch takes a tensor with no dimensions for a number, and rounds it to the other's type."""
        common = self.pointwise_type("add", args)
        wider = [self.nodes[arg].dtype is not common and not self.nodes[arg].ndim for arg in args]
        return tuple(
            self.convert(arg, common) if common.is_short_float and is_wider and arg not in self.values else arg
            for arg, is_wider in zip(args, wider, strict=True)
        )

    def refuse_matrices(self, what: str, *nodes: int) -> None:
        if not self._matrices.isdisjoint(nodes):
            raise TraceError(
                f"{user_place()}: {what} means one thing for np.matrix, and another for arrays and in tilemm. "
                "Pass np.asarray(matrix), and write @ for a product."
            )

    # ---- Autocast: float operands are rounded to its type, and a float32 vector does not widen that

    def pointwise_type(self, function: str, args: Sequence[int]) -> DType:
        dtype = super().pointwise_type(function, args)
        if dtype is FLOAT32 and (autocast := self.dialect.autocast()):
            types = {self.nodes[arg].dtype for arg in args if not self._is_vector_argument(arg)}
            if {t for t in types if t.kind is Kind.FLOAT and not t.is_number} == {autocast}:
                return autocast
        return dtype

    def matmul(self, a: int, b: int, result: DType | None = None, precision: str | None = None) -> int:
        if autocast := self.dialect.autocast():
            a, b = self.autocast_operand(a, autocast), self.autocast_operand(b, autocast)
        a, b = self._narrowed(a, self.nodes[b].dtype), self._narrowed(b, self.nodes[a].dtype)
        a, b = quantized.product_operands(self, a, b)
        a, b = operands.promoted(self, a, b)
        if (own := self.nodes[a].dtype) is self.nodes[b].dtype and own in operands.MULTIPLIED_AS:
            multiply = partial(super().matmul, precision=None)
            position = operands.product_in_another_type(self, multiply, a, b, result)
        else:
            position = super().matmul(a, b, result, self.precision if own.real is FLOAT32 else None)
        self.operands_of[position] = a, b
        return position

    def _narrowed(self, operand: int, other: DType) -> int:
        """In the other operand's type, if it is float32 only because reductions of that type give float32."""
        if self.nodes[operand].dtype is not FLOAT32 or other not in (FLOAT16, BFLOAT16):
            return operand
        found, is_widened = [operand], False
        for position in found:
            node = self.nodes[position]
            if isinstance(node.op, Array | Convert) and node.ndim:
                return operand
            is_widened |= isinstance(node.op, Reduce) and self.nodes[node.args[0]].dtype is other
            found += [arg for arg in set(node.reads) if self.nodes[arg].dtype is FLOAT32 and arg not in found]
        return self.autocast_operand(operand, other) if is_widened else operand

    def _is_vector_argument(self, value: int) -> bool:
        while (node := self.nodes[value]).op.is_view or isinstance(node.op, Detach):
            value = node.args[0]
        return isinstance(node.op, Array) and node.ndim == 1 and node.dtype is FLOAT32

    def autocast_operand(self, operand: int, dtype: DType) -> int:
        """The conversion goes beneath any views, where it reads along the array's own rows."""
        node = self.nodes[operand]
        if dtype is node.dtype or node.dtype not in (FLOAT16, BFLOAT16, FLOAT32):
            return operand
        if node.op.is_view:
            return self.add(node.op, (self.autocast_operand(node.args[0], dtype), *node.args[1:]), dtype, node.name)
        return quantized.in_type(self, operand, dtype)

    # ---- Reads and writes

    def note_read(self, storage: Storage, for_gradients: bool) -> None:
        storage.check()
        if for_gradients:
            self.attach_pending_gradients()
        if storage.argument is not None:
            for read_later in self.written.values():
                read_later.add(storage.argument)

    def attach_pending_gradients(self) -> None:
        """This runs the user's own backward functions, so it needs the library's modes as the user has them."""
        if self.made_untracked:
            made, self.made_untracked = self.made_untracked, []
            self.dialect.attach_gradients(made)

    def write(self, target: ArrayStandIn, value: ArrayStandIn) -> None:
        node, tracked = value.node, self.dialect.tracks_gradients()
        if not tracked:
            self.untracked_writes += 1
        if self._began_tracked:  # a derivative that is still to be attached means the values before this write
            self.dialect.attach_gradients(list(self.made_untracked))
        with self.uncounted():
            target.memory.write(target.path, node, tracked)
        if (argument := target.memory.storage.argument) is not None:
            self.written.setdefault(argument, set())


def _is_spelled_out(value: float) -> bool:
    """Whether it stands on the user's line, or on one of ours that leads from there to here.

    So a number in tilemm's own maths is compiled in only while it is written out. A named one can become a parameter.
    """
    frame, last = sys._getframe(2), user_frame()
    while True:
        constants = [
            i.argval for i in current_line(frame) if i.opname == "LOAD_CONST" and type(i.argval) is type(value)
        ]
        if any(constant is value if type(value) is float else constant == value for constant in constants):
            return True
        if frame is last or frame.f_back is None:
            return False
        frame = frame.f_back
