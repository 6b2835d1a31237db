"""Compiles a traced function for this processor, with LLVM, when it is first called.

That takes milliseconds and writes no file. Numba, which is also built on LLVM, needs seconds.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from inspect import get_annotations
from operator import attrgetter, call
from typing import Annotated, Any, ClassVar, get_args, get_origin

import torch

from ppo_gym.agents.control.compiled import tracing
from ppo_gym.agents.control.compiled.tracing import FLOAT, INT, VECTOR, Array, Number, result_of

# What a kernel's arguments and a record's fields can be, besides records and lists of them.
# Outside a kernel they are Python's numbers and torch's tensors.
Int = Annotated[Any, INT, None]
Float = Annotated[Any, FLOAT, None]
Ints = Annotated[Any, INT, torch.int64]
Floats = Annotated[Any, FLOAT, torch.float32]
Vectors = Annotated[Any, VECTOR, torch.float32]

_compiling = threading.RLock()


@dataclass(eq=False)
class Record:
    """A dataclass that kernels can read. It holds its tensors, and their present addresses."""

    def __post_init__(self) -> None:
        self._held: list[object] = []
        kind: type = type(self)
        (layout, converters), values = _layout(kind), []
        for name, convert in converters.items():
            value = getattr(self, name)
            if isinstance(value, list):
                value = _Memory(b"".join(record._memory.bytes for record in value))
            elif isinstance(value, torch.Tensor):
                value = value.detach()  # which keeps this memory if `data` is replaced
            self._held.append(value)
            values.append(convert(value))
        self._memory = _Memory(layout.pack(*values))
        self.address = self._memory.address


class _Memory:
    def __init__(self, content: bytes) -> None:
        self.bytes = ctypes.create_string_buffer(content, len(content))
        self.address = ctypes.addressof(self.bytes)


class kernel:
    """A decorator. Python can call the result, which frees the GIL, and so can another kernel."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._kinds = function, list(_fields(function).values())
        self._converters = list(map(_converter, self._kinds))
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> None:
        if self._compiled is None:
            with _compiling:
                self._compiled = self._compiled or self._compile()
        if tracing.listing.get(None) is None:
            self._compiled(*map(call, self._converters, arguments))
        else:
            target = f"inttoptr (i64 {self._address} to ptr)"
            tracing.write(f"call void {target}({', '.join(map(str, arguments))})")

    def _compile(self) -> Any:
        from llvmlite import binding as llvm

        arguments = [_traced(kind, f"%argument{i}") for i, kind in enumerate(self._kinds)]
        outer = tracing.listing.set(body := tracing.Listing())
        try:
            self._function(*arguments)
        finally:
            tracing.listing.reset(outer)
        head = f"define void @kernel({', '.join(map(str, arguments))}) nounwind {{"
        module = llvm.parse_assembly("\n".join([head, *body.variables, *body.lines, "ret void }"]))
        machine = _machine()
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_interleaving = False  # they only cost time to compile
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._address = self._engine.get_function_address("kernel")
        scalars: dict[Any, Any] = {Int: ctypes.c_int64, Float: ctypes.c_float}
        types = (scalars.get(kind, ctypes.c_void_p) for kind in self._kinds)
        return ctypes.CFUNCTYPE(None, *types)(self._address)


def vectors(count: int) -> torch.Tensor:
    """Zeros, as `Vectors`."""
    return torch.zeros(count, tracing.LANES, dtype=torch.float32, device="cpu")


@cache
def can_compile() -> bool:
    """LLVM has no wheel for some systems, and others forbid a program to run code that it wrote."""
    try:
        from llvmlite import binding as llvm

        llvm.check_jit_execution()
    except (ImportError, OSError):
        return False
    return True


def has_wide_registers() -> bool:
    """Whether one register holds a whole vector."""
    return "+avx512f" in _features()


class _TracedRecord:
    """A record's address. It is also that of a list, since its records lie end to end."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name = kind, name

    def __str__(self) -> str:
        return f"ptr {self._name}"

    def __getitem__(self, index: Any) -> "_TracedRecord":
        first = Array(INT, self._name) + index * len(_fields(self._kind))
        return _TracedRecord(self._kind, first.name)

    def __getattr__(self, name: str) -> Any:
        fields = _fields(self._kind)
        if name not in fields:
            return partial(getattr(self._kind, name), self)  # a method
        place, kind = Array(INT, self._name) + list(fields).index(name), fields[name]
        stored = {Int: INT, Float: FLOAT}.get(kind, "ptr")
        return _traced(kind, result_of(f"load {stored}, {place}, !invariant.load !{{}}"))


def _traced(kind: Any, name: str) -> Any:
    if get_origin(kind) is not Annotated:
        return _TracedRecord(get_args(kind)[0] if get_origin(kind) is list else kind, name)
    element, dtype = kind.__metadata__
    return Number(element, name) if dtype is None else Array(element, name)


def _converter(kind: Any) -> Callable[[Any], int | float]:
    """From a Python object of this kind to the number or the address that a kernel takes."""
    if kind is Int or kind is Float:
        return int if kind is Int else float
    metadata = getattr(kind, "__metadata__", None)
    return partial(_address, metadata[1]) if metadata else attrgetter("address")


def _address(dtype: torch.dtype, tensor: torch.Tensor) -> int:
    if not (tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous()):
        raise TypeError(f"This kernel takes a contiguous tensor of {dtype} on the CPU.")
    return tensor.data_ptr()


@cache
def _layout(record: type) -> tuple[struct.Struct, dict[str, Callable[[Any], int | float]]]:
    """Each field has eight bytes, and a converter."""
    fields = _fields(record)
    formats = "".join("f4x" if kind is Float else "q" for kind in fields.values())
    return struct.Struct(formats), {name: _converter(kind) for name, kind in fields.items()}


@cache
def _fields(owner: Any) -> dict[str, Any]:
    kinds = get_annotations(owner).items()
    return {name: kind for name, kind in kinds if kind is not None and kind is not ClassVar}


@cache
def _features() -> str:
    from llvmlite import binding as llvm

    return llvm.get_host_cpu_features().flatten()


def _machine() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(llvm.get_host_cpu_name(), _features(), jit=True)
