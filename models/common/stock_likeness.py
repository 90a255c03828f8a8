"""What keeps a family's class usable in place of the stock one: its `forward` signature, and older tensor names."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

ADDED = {"pruning": None, "prompt_mask": None, "output_pruning": False}


def forward_like(stock: Any) -> Callable[..., Any]:
    """A `forward` that takes the arguments of the class `stock` and ours, and hands them to `pruned_forward` by name.

    `generate`, `Trainer` and PEFT read the signature to learn what a model takes.
    """
    *named, keywords = signature(stock.forward).parameters.values()
    names = [parameter.name for parameter in named[1:]]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Also takes this call's `pruning`, a `prompt_mask` that is false on answers, and `output_pruning`."""
        if len(args) > len(names):
            raise TypeError(f"forward() takes at most {len(names)} positional arguments; got {len(args)}.")
        return self.pruned_forward(**dict(zip(names, args, strict=False)), **kwargs)

    added = [Parameter(name, Parameter.KEYWORD_ONLY, default=default) for name, default in ADDED.items()]
    forward.__signature__ = signature(forward).replace(parameters=[*named, *added, keywords])  # type: ignore[attr-defined]
    return can_return_tuple(deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")(forward))


def read_older_names(ours: Any, stock_key: str) -> None:
    """transformers renames the tensors of older checkpoints, such as llava-1.5-7b-hf, only for classes it knows."""
    register_checkpoint_conversion_mapping(ours.__name__, get_checkpoint_conversion_mapping(stock_key), overwrite=True)
