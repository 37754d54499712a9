"""A stand-in for a GPU: tensors that say they are on the meta device, and keep their data.

As on a GPU, an operation raises if it mixes them with tensors on the CPU, other than scalars and
indices, and they can't be handed to numpy.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device="meta")
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run_on_cpu(func, args, kwargs or {})

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def tolist(self):
        return self.held.tolist()


class MetaWithData(TorchDispatchMode):
    """Within this context, whatever is moved to the meta device or made there keeps its data."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run_on_cpu(func, args, kwargs or {})


def run_on_cpu(func, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    from_device = any(isinstance(each, OnDevice) for each in tensors)
    mixes = from_device and any(each.is_cpu and each.ndim for each in tensors)
    is_indexing = func.overloadpacket in INDEXING and not args[0].is_cpu
    if mixes and not is_indexing and func != aten.copy_.default:
        raise RuntimeError(f"{func} got tensors on two devices")
    to_device = from_device
    if kwargs.get("device") is not None:
        to_device, kwargs = kwargs["device"].type == "meta", {**kwargs, "device": "cpu"}
    plain_args, plain_kwargs = tree_map_only(OnDevice, lambda each: each.held, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if func.overloadpacket.__name__.endswith("_") and result is not None:
        return args[0]
    return tree_map_only(torch.Tensor, OnDevice, result) if to_device else result
