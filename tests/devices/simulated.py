"""A second device, "sim", whose tensors hold real numbers on the CPU.

It refuses what CUDA or MPS would: mixed devices, `.numpy()`, float64 and sparse tensors. Importing
it changes torch for the whole process.
"""

import contextlib

import safetensors.torch
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
COPIES = (aten.copy_, aten._to_copy)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
WAITING = (aten._local_scalar_dense, aten.is_nonzero, aten.nonzero, aten.masked_select)
waits = []  # each operation for which the host would wait for the device


class Backend(backend_registration._DummyBackendModule):
    _initialized = True
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16])
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: None)
    device = staticmethod(contextlib.nullcontext)


backend_registration._setup_privateuseone_for_python_backend("sim", Backend())


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.is_sparse or host.dtype == torch.float64:
            raise TypeError(f"The device takes no {host.layout} tensor of {host.dtype}.")
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device="sim:0"
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return simulate(operation, *args, **kwargs or {})

    def __repr__(self):
        return f"Simulated({self.host})"

    def __deepcopy__(self, memo):
        return torch.nn.Parameter(self.clone(), self.requires_grad)

    def numpy(self, force=False):
        raise TypeError("Copy the tensor to the CPU first.")

    def tolist(self):
        waits.append("tolist")
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    data = property(torch.Tensor.detach, lambda self, new: setattr(self, "host", new.host))


def simulate(operation, *args, **kwargs):
    kind, first = operation.overloadpacket, next(iter(args), None)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if kind in INDEXING:  # indices may come from the CPU
        tensors = [first]
    if kind not in COPIES and any(x.ndim and not isinstance(x, Simulated) for x in tensors):
        raise RuntimeError(f"{operation} got tensors on two devices.")
    goes_to_host = torch.device(kwargs.get("device") or "sim").type == "cpu"
    if goes_to_host or kind in WAITING or (kind is aten.copy_ and not isinstance(first, Simulated)):
        waits.append(str(operation))
    if kwargs.get("device"):
        kwargs["device"] = "cpu"
    own_args, own_kwargs = tree_map_only(Simulated, lambda x: x.host, (args, kwargs))
    result = operation(*own_args, **own_kwargs)
    if operation._schema.is_mutable and own_args and result is own_args[0]:
        return first
    return result if goes_to_host else tree_map_only(torch.Tensor, Simulated, result)


def move(module, convert, recurse=True):
    """As on CUDA, tied weights stay tied."""
    moved = {}
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            if weight not in moved:
                moved[weight] = torch.nn.Parameter(convert(weight.detach()), weight.requires_grad)
            setattr(part, name, moved[weight])
        for name, buffer in part.named_buffers(recurse=False):
            part._buffers[name] = convert(buffer)
    return module


def save_from_host(tensors, *args, save=safetensors.torch.save_file, **kwargs):
    """safetensors would read the device's memory itself."""
    save({name: tensor.cpu() for name, tensor in tensors.items()}, *args, **kwargs)


torch.nn.Module._apply = move
safetensors.torch.save_file = save_from_host
any_library, aten_library = (
    torch.library.Library("_", "IMPL"),
    torch.library.Library("aten", "IMPL"),
)
any_library.fallback(simulate, "PrivateUse1")
for factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
):
    aten_library.impl(factory, lambda *a, _own=factory, **k: simulate(_own, *a, **k), "PrivateUse1")
aten_library.impl(
    "_copy_from", lambda x, to, _=False: simulate(aten.copy_.default, to, x), "PrivateUse1"
)
