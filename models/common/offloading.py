"""For weights that stock code reads outside their own module's `forward`, when offloaded ones are not there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

try:
    from accelerate.utils import align_module_device
except ImportError:  # then nothing is offloaded
    align_module_device = None


@contextmanager
def in_memory(*modules: nn.Module) -> Iterator[None]:
    """Load the modules' own weights for the length of the block."""
    with ExitStack() as stack:
        for module in modules:
            if any(weight.is_meta for weight in module.parameters(recurse=False)):
                stack.enter_context(align_module_device(module))
        yield


class NewlineStaysInMemory:
    """accelerate never loads a single parameter that a map sends to disk. This one is a vector, so it stays."""

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        if isinstance(places := kwargs.get("device_map"), dict):
            lost = [name for name, place in places.items() if name.endswith("image_newline") and place == "disk"]
            kwargs["device_map"] = places | dict.fromkeys(lost, "cpu")
        return super().from_pretrained(*args, **kwargs)  # type: ignore[misc]
