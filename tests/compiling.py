"""Stand-ins for a compiler and for CUDA graphs, and a count of the operations that run outside them."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import CompileConfig

from leanvlm.models.graphs import CudaRecorder


def counting_config(mode=None):
    """A config whose backend only lists its graphs, and that list. A `Launches` does not see what they run."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return _disable_current_modes()(graph.forward)

    return CompileConfig(fullgraph=True, backend=backend, mode=mode), graphs


class Launches(TorchDispatchMode):
    total = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.total += not operation.is_view
        return operation(*args, **(kwargs or {}))


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats the same operations on the same memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        assert operation is not torch.ops.aten.lift_fresh.default or not args[0].ndim, "a copy from the host"
        result = operation(*args, **(kwargs or {}))
        if operation.namespace == "aten" and not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for held, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if held is not new:
                    held.copy_(new)


@contextmanager
def taping(monkeypatch):
    """Graphs are recorded on the CPU, and nothing is compiled. It gives the list of all replays."""
    replays = []

    def record(_, run, device):
        with Tape() as tape:
            outputs = run()
        return lambda: replays.append(tape) or tape.replay(), outputs

    with monkeypatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setattr(CudaRecorder, "can_record", lambda *_: True)
        patch.setattr(CudaRecorder, "record", record)
        yield replays
