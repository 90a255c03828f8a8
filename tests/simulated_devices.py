"""Two accelerators that compute on the CPU, refuse to mix as CUDA does, and count what a GPU would pay for.

They borrow the device type "lazy", which torch knows without any set-up, so other tests see no trace of them.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

FIRST, SECOND = "lazy:0", "lazy:1"
aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
CROSSING = (aten.copy_, aten._has_compatible_shallow_copy_type)
SIZED_BY_VALUES = (aten.nonzero, aten.masked_select, aten._unique2, aten.unique_dim, aten.bincount)
READING = (aten._local_scalar_dense, aten.equal, *SIZED_BY_VALUES)


@dataclass
class Costs:
    operations: int = 0
    launches: int = 0  # the operations that are not views
    syncs: int = 0
    attention_calls: list = field(default_factory=list)  # each call's queries and mask


class Placed(torch.Tensor):
    """Claims to be on `device`, and holds its values in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device=None, requires_grad=False):
        if device is None:  # accelerate makes a parameter by calling the type of the one that it replaces
            return torch.nn.Parameter(host, requires_grad)
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        placed = cls._make_wrapper_subclass(cls, host.shape, **layout, dtype=host.dtype, device=device)
        placed.host = host
        return placed

    def __repr__(self):
        return f"{self.host} on {self.device}"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {}, Costs())


def _mapped(change, tree):
    """torch's own functions for this would take most of the simulation's time."""
    if isinstance(tree, torch.Tensor):
        return change(tree)
    return type(tree)([_mapped(change, part) for part in tree]) if type(tree) in (list, tuple) else tree


def _tensors(tree):
    found = []
    _mapped(found.append, tree)
    return found


def _on_host(tree):
    return _mapped(lambda tensor: tensor.host if isinstance(tensor, Placed) else tensor, tree)


def _is_simulated(device):
    return device is not None and torch.device(device).type == "lazy"


def _require_one_device(operation, args, tensors):
    """A CPU tensor may join if it is a single number, or an index into a tensor on the device."""
    indices = [index for index in args[1] if index is not None] if operation.overloadpacket in INDEXING else []
    exempt = [index for index in indices if isinstance(args[0], Placed) and not isinstance(index, Placed)]
    devices = {
        tensor.device
        for tensor in tensors
        if isinstance(tensor, Placed) or (tensor.ndim and not any(tensor is index for index in exempt))
    }
    if len(devices) > 1 and operation.overloadpacket not in CROSSING:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {devices}.")
    return any(index.dtype == torch.bool for index in indices)


def _compute(operation, args, kwargs, costs):
    tensors = _tensors((args, [*kwargs.values()]))
    source = next((tensor.device for tensor in tensors if isinstance(tensor, Placed)), None)
    device = kwargs.get("device") or source
    if source is None and not _is_simulated(device):
        return operation(*args, **kwargs)
    has_boolean_index = _require_one_device(operation, args, tensors)
    costs.operations += 1
    costs.launches += not operation.is_view
    costs.syncs += has_boolean_index or operation.overloadpacket in READING or not _is_simulated(device)
    operation = aten.convolution.default if operation is aten.convolution_overrideable.default else operation
    if operation is aten.histc.default:  # CUDA's takes integers
        return Placed(operation(_on_host(args[0]).float(), *args[1:]).to(args[0].dtype), device)
    options = {name: "cpu" if name == "device" else _on_host(value) for name, value in kwargs.items()}
    result = operation(*_on_host(args), **options)
    if operation._schema.is_mutable and result is _on_host(args[0]) and result.shape == args[0].shape:
        return args[0]
    if not _is_simulated(device):
        return result
    return _mapped(lambda host: Placed(host, torch.device("lazy", device.index or 0)), result)


class _Operations(TorchDispatchMode):
    def __init__(self, costs):
        super().__init__()
        self.costs = costs

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {}, self.costs)


class _Functions(TorchFunctionMode):
    """What torch does without its dispatcher: tensors from and to Python's values. Also, attention is one kernel."""

    def __init__(self, costs):
        super().__init__()
        self.costs = costs

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, costs = kwargs or {}, self.costs
        own = args[0] if args and isinstance(args[0], Placed) else None
        if function is torch.Tensor.new_tensor and own is not None:
            function, args, kwargs = torch.tensor, args[1:], {"dtype": own.dtype, "device": own.device} | kwargs
        if function in (torch.tensor, torch.as_tensor) and not torch.is_tensor(args[0]):
            costs.syncs += sum(isinstance(leaf, Placed) for leaf in _tensors(args))
            return function(*_on_host(args), **kwargs | {"device": "cpu"}).to(kwargs.get("device") or "cpu")
        if own is None:
            return function(*args, **kwargs)
        if function is torch.Tensor.tolist:
            return own.cpu().tolist()
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(_on_host(part)) if isinstance(part, list) else part for part in index)
            values = [one if torch.is_tensor(one) else torch.tensor(one, dtype=own.dtype) for one in args[2:]]
            return function(own, index, *values)
        if function is torch.nn.functional.scaled_dot_product_attention and not own.requires_grad:
            costs.attention_calls.append((own, args[3] if len(args) > 3 else kwargs.get("attn_mask")))
            return _compute(aten.scaled_dot_product_attention.default, args, kwargs, costs)
        return function(*args, **kwargs)


@contextmanager
def simulation():
    """Within it, tensors can be made on `FIRST` and `SECOND`."""
    costs = Costs()
    with _Functions(costs), _Operations(costs):
        yield costs
