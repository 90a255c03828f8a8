"""What keeps a subclass usable in place of the stock class: its signature, older tensor names, and offloading."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from inspect import Parameter, signature
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

if TYPE_CHECKING:
    ModelBase = PreTrainedModel
else:
    ModelBase = object  # of a mixin that goes before `PreTrainedModel`

ADDED = {"pruning": None, "prompt_mask": None, "output_pruning": False}


def forward_like(stock: Any, without: Collection[str] = (), further: Collection[str] = ()) -> Callable[..., Any]:
    """A `forward` that takes the arguments of the class `stock` and ours, and hands them to `pruned_forward` by name.

    `generate`, `Trainer` and PEFT read the signature to learn what a model takes.
    `further` names a family's own inputs.
    """
    *named, keywords = (one for one in signature(stock.forward).parameters.values() if one.name not in without)
    names = [one.name for one in named[1:] if one.kind != Parameter.KEYWORD_ONLY]

    def forward(self: Any, *args: object, **kwargs: object) -> object:
        """Also takes this call's `pruning`, a `prompt_mask` that is false on answers, and `output_pruning`."""
        if len(args) > len(names):
            raise TypeError(f"forward() takes at most {len(names)} positional arguments; got {len(args)}.")
        return self.pruned_forward(**dict(zip(names, args, strict=False)), **kwargs)

    defaults = ADDED | dict.fromkeys(further)
    added = [Parameter(name, Parameter.KEYWORD_ONLY, default=default) for name, default in defaults.items()]
    forward.__signature__ = signature(forward).replace(parameters=[*named, *added, keywords])  # type: ignore[attr-defined]
    return can_return_tuple(deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")(forward))


def read_older_names(ours: type, stock_key: str) -> None:
    """transformers renames the tensors of older checkpoints, such as llava-1.5-7b-hf, only for classes it knows."""
    register_checkpoint_conversion_mapping(ours.__name__, get_checkpoint_conversion_mapping(stock_key), overwrite=True)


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


class NewlineStaysInMemory(ModelBase):
    """accelerate never loads a single parameter that a map sends to disk. This one is a vector, so it stays."""

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        if isinstance(placement := kwargs.get("device_map"), dict):
            lost = [name for name, place in placement.items() if name.endswith("image_newline") and place == "disk"]
            kwargs["device_map"] = placement | dict.fromkeys(lost, "cpu")
        return super().from_pretrained(*args, **kwargs)
