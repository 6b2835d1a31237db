"""Numbers that write down what is done to them, as LLVM's instructions.

A kernel's Python runs once, on these. So `loop` and `when` stand for a loop and a branch of the
compiled code, while Python's own `for` and `if` are decided as it is written down.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partialmethod
from typing import Any, NamedTuple, Self

LANES = 16  # the numbers in a vector. Each operation acts on all of them at once


class Type(NamedTuple):
    element: str  # "i1", or one of `_RANKS`
    is_vector: bool = False

    def __str__(self) -> str:
        return f"<{LANES} x {self.element}>" if self.is_vector else self.element


_RANKS = "i64", "float", "double"  # an operation on two of them gives the later
INT, FLOAT, DOUBLE = map(Type, _RANKS)
INDICES, VECTOR = Type("i64", True), Type("float", True)


class Listing:
    """The body of one function."""

    def __init__(self) -> None:
        self.variables: list[str] = []
        self.lines: list[str] = []

    def new_name(self) -> str:
        return f"x{len(self.lines)}.{len(self.variables)}"


listing = ContextVar[Listing]("listing")


def write(*lines: str) -> None:
    listing.get().lines.extend(lines)


def result_of(instruction: str) -> str:
    name = f"%{listing.get().new_name()}"
    write(f"{name} = {instruction}")
    return name


class Number:
    """A scalar or a vector. As in NumPy, integers become floats and scalars are broadcast."""

    def __init__(self, kind: Type, name: str) -> None:
        self.type, self._name = kind, name

    @property
    def name(self) -> str:
        return self._name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("This is not known until the kernel runs. Use `when` or `where`.")

    def _apply(self, on_ints: str, on_floats: str, other: Any, swaps: bool = False) -> "Number":
        a, b = _alike(other, self) if swaps else _alike(self, other)
        operation = on_ints if a.type.element == "i64" else on_floats
        kind = Type("i1", a.type.is_vector) if "cmp" in operation else a.type
        return Number(kind, result_of(f"{operation} {a}, {b.name}"))

    # `contract` lets a product and a sum become one instruction. Nothing is reordered.
    __add__ = __radd__ = partialmethod(_apply, "add", "fadd contract")
    __mul__ = __rmul__ = partialmethod(_apply, "mul", "fmul contract")
    __sub__ = partialmethod(_apply, "sub", "fsub contract")
    __rsub__ = partialmethod(_apply, "sub", "fsub contract", swaps=True)
    __truediv__ = partialmethod(_apply, "sdiv", "fdiv")  # integers round towards 0
    __rtruediv__ = partialmethod(_apply, "sdiv", "fdiv", swaps=True)
    __lt__ = partialmethod(_apply, "icmp slt", "fcmp olt")
    __gt__ = partialmethod(_apply, "icmp sgt", "fcmp ogt")
    __le__ = partialmethod(_apply, "icmp sle", "fcmp ole")
    equals = partialmethod(_apply, "icmp eq", "fcmp oeq")

    def __neg__(self) -> "Number":
        return self._apply("mul", "fmul", -1)


class Variable(Number):
    """A number that `set` and `+=` can change, also from one turn of a loop to the next."""

    def __init__(self, kind: Type, start: Any = 0) -> None:
        super().__init__(kind, f"%{listing.get().new_name()}")
        listing.get().variables.append(f"{self._name} = alloca {kind}")
        self.set(start)

    @property
    def name(self) -> str:
        return result_of(f"load {self.type}, ptr {self._name}")

    def set(self, value: Any) -> None:
        write(f"store {_as(self.type, value)}, ptr {self._name}")

    def __iadd__(self, value: Any) -> Self:  # type: ignore[misc]
        self.set(self + value)
        return self


class Array:
    """An address, whose bounds nothing checks. A vector of indices reads or writes a vector."""

    def __init__(self, element: Type, name: str) -> None:
        self.element, self.name = element, name

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, index: Any) -> "Array":
        return Array(self.element, result_of(f"getelementptr {self.element}, {self}, {_of(index)}"))

    def __getitem__(self, index: Any) -> Any:
        if not _of(index).type.is_vector:
            return Number(self.element, result_of(f"load {self.element}, {self + index}, align 4"))
        kind = Type(self.element.element, True)
        given = f"<{LANES} x ptr> {(self + index).name}, {_ALL_LANES}, {kind} poison"
        return Number(kind, result_of(f"call {kind} @llvm.masked.gather({given})"))

    def __setitem__(self, index: Any, value: Any) -> None:
        if not _of(index).type.is_vector:
            write(f"store {_as(self.element, value)}, {self + index}, align 4")
            return
        given = f"{_as(Type(self.element.element, True), value)}, <{LANES} x ptr>"
        write(f"call void @llvm.masked.scatter({given} {(self + index).name}, {_ALL_LANES})")


_ALL_LANES = f"<{LANES} x i1> splat (i1 true)"
LANE: Any = Number(INDICES, f"<{', '.join(f'i64 {i}' for i in range(LANES))}>")


def loop(end: Any, step: int = 1) -> Iterator[Any]:
    """As `range(0, end, step)`."""
    index, label = Variable(INT), listing.get().new_name()
    write(f"br label %{label}.again", f"{label}.again:")
    with when(index < end):
        yield Number(INT, index.name)
        index += step
        write(f"br label %{label}.again", f"{label}.never:")


@contextmanager
def when(condition: Any) -> Iterator[None]:
    given, label = str(condition), listing.get().new_name()
    write(f"br {given}, label %{label}.then, label %{label}.after", f"{label}.then:")
    yield
    write(f"br label %{label}.after", f"{label}.after:")


def where(condition: Any, a: Any, b: Any) -> Any:
    a, b = _alike(a, b)
    kind = Type(a.type.element, a.type.is_vector or condition.type.is_vector)
    return Number(kind, result_of(f"select {condition}, {_as(kind, a)}, {_as(kind, b)}"))


def at_least(x: Any, lowest: Any) -> Any:
    """A NaN stays one, here and in all that follows."""
    return where(x < lowest, lowest, x)


def at_most(x: Any, highest: Any) -> Any:
    return where(x > highest, highest, x)


def clip(x: Any, lowest: Any, highest: Any) -> Any:
    return at_most(at_least(x, lowest), highest)


def total(x: Any) -> Any:
    """Of a vector's lanes."""
    given = f"float -0.0, {x}"
    return Number(FLOAT, result_of(f"call reassoc float @llvm.vector.reduce.fadd({given})"))


def sqrt(x: Any) -> Any:
    return Number(x.type, result_of(f"call {x.type} @llvm.sqrt({x})"))


def log(x: Any) -> Any:
    return Number(x.type, result_of(f"call {x.type} @llvm.log({x})"))


def exp(x: Any) -> Any:
    power, rest = _exp_parts(clip(x, -88, 89))  # which give 0 and infinity
    return power * (1 + rest)


def expm1(x: Any) -> Any:
    power, rest = _exp_parts(clip(x, -30, 30))
    return power * rest + (power - 1)


def tanh(x: Any) -> Any:
    growth = expm1(2 * x)
    return growth / (growth + 2)


def _exp_parts(x: Any) -> tuple[Any, Any]:
    """2^n and e^r - 1, where x = n log 2 + r. LLVM's own `exp` would take one lane at a time."""
    # Adding this rounds to an integer, and leaves n + 127 in the low bits.
    rounder = 1.5 * 2**23 + 127
    shifted = x * (1 / math.log(2)) + rounder
    n, coarse = shifted - rounder, 0.693359375  # log 2 in so few bits that its products are exact
    r = x - n * coarse - n * (math.log(2) - coarse)
    series = 1 / math.factorial(7)
    for k in range(6, 1, -1):
        series = series * r + 1 / math.factorial(k)
    ints, by = Type("i32", x.type.is_vector), "splat (i32 23)" if x.type.is_vector else "23"
    bits = result_of(f"shl {ints} {result_of(f'bitcast {shifted} to {ints}')}, {by}")
    return Number(x.type, result_of(f"bitcast {ints} {bits} to {x.type}")), r + r * r * series


def _of(value: Any) -> Number:
    if isinstance(value, Number):
        return value
    if isinstance(value, int):
        return Number(INT, str(value))
    [rounded] = struct.unpack("f", struct.pack("f", value))
    return Number(FLOAT, f"0x{struct.pack('>d', rounded).hex()}")


def _alike(a: Any, b: Any) -> tuple[Number, Number]:
    types = _of(a).type, _of(b).type
    element = max((x.element for x in types), key=_RANKS.index)
    kind = Type(element, any(x.is_vector for x in types))
    return _as(kind, a), _as(kind, b)


def _as(kind: Type, value: Any) -> Number:
    x = _of(value)
    if x.type.element != kind.element:
        converted = Type(kind.element, x.type.is_vector)
        how = {"i64": "sitofp", "float": "fpext", "double": "fptrunc"}[x.type.element]
        x = Number(converted, result_of(f"{how} {x} to {converted}"))
    if kind.is_vector and not x.type.is_vector:
        first = result_of(f"insertelement {kind} poison, {x}, i64 0")
        spread = f"shufflevector {kind} {first}, {kind} poison, <{LANES} x i32> zeroinitializer"
        x = Number(kind, result_of(spread))
    return x
