"""Loading a PEFT adapter, such as a LoRA, onto a model. It stays unmerged, so no rounding takes from it."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..utils.checks import InputError, as_input_error
from .hub_source import Source, required_file, with_options
from .loading import require_exact_tensors
from .sources import optional_files, read_json

Adapter = str | os.PathLike[str]
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def base_and_adapter(model: Source, adapter: Adapter | None) -> tuple[Source, Adapter | None]:
    """A folder that holds only an adapter stands for its base with that adapter."""
    if not os.path.isfile(Path(model, ADAPTER_CONFIG_NAME)) or Path(model, CONFIG_NAME).exists():  # noqa: PTH113 - Path may raise
        return model, adapter
    if adapter is not None:
        raise InputError(f"{model} is an adapter already. Give its base as the model, or leave out the other adapter.")
    config = read_json(model, ADAPTER_CONFIG_NAME)
    if not (base := config.get("base_model_name_or_path")):
        raise InputError(f"The adapter {model} names no base model. Give that as --model, and this as --adapter.")
    return with_options(base, revision=config["revision"]) if config.get("revision") else base, os.fspath(model)


def adapter_folder(adapter: Adapter) -> Path:
    """Where its files are, once they are downloaded."""
    if find_spec("peft") is None:
        raise InputError("An adapter needs PEFT. Run: pip install peft")
    try:
        folder = Path(required_file(adapter, ADAPTER_CONFIG_NAME)).parent
    except (OSError, ValueError) as error:
        raise InputError(f"{adapter} is no adapter: its {ADAPTER_CONFIG_NAME} cannot be read. {error}") from error
    if not any(optional_files(adapter, [name]) for name in WEIGHTS):
        raise InputError(f"The adapter {adapter} has no {WEIGHTS[0]}. Save it again.")
    return folder


def load_adapter(model: Any, adapter: Adapter) -> None:
    """transformers only logs a tensor that does not fit, which would leave the base model as it was."""
    with as_input_error(f"The adapter {adapter} does not fit this model", RuntimeError):
        info = model.load_adapter(str(adapter_folder(adapter)))
    require_exact_tensors(adapter, vars(info))
    model.eval()
