"""For models whose methods take files and text, and so need their processor."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from transformers import AutoTokenizer, ProcessorMixin

from ...utils.checks import InputError
from ..batching import input_device
from .stock_likeness import ModelBase

WHERE_FROM = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder")
PRIVATE = ("proxies", "token")  # a proxy's address may hold a password


class Credentials(dict[str, object]):
    """They are left out when a model is pickled or printed."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return dict, ()

    def __deepcopy__(self, memo: dict[int, object]) -> "Credentials":
        return self

    def __repr__(self) -> str:
        return "Credentials(...)"


class OwnProcessorMixin(ModelBase):
    """Goes before `PreTrainedModel` among the bases. Unless `processor` is set, it is loaded from the repository."""

    processor_class: ClassVar[type[ProcessorMixin]]
    processor: Any = None

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike | None, *args: object, **kwargs: Any
    ) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.loaded_from = {name: kwargs[name] for name in WHERE_FROM if name in kwargs and name not in PRIVATE}
        model.credentials = Credentials({name: kwargs[name] for name in PRIVATE if name in kwargs})
        return loaded

    def on_device(self, batch: Mapping[str, object]) -> dict[str, Any]:
        """The batch with its own tensors on the model's device."""
        device = input_device(self)
        return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}

    def own_processor(self) -> Any:
        if self.processor is None:
            if not self.name_or_path:
                name = self.processor_class.__name__
                raise InputError(f"This model was not loaded from a repository. Set model.processor to a {name}.")
            where = {**getattr(self, "loaded_from", {}), **getattr(self, "credentials", {}), "trust_remote_code": False}
            # Without the config, AutoTokenizer would try to load it, and warn that it does not know its type.
            tokenizer = AutoTokenizer.from_pretrained(self.name_or_path, config=self.config, **where)
            self.processor = self.processor_class.from_pretrained(self.name_or_path, tokenizer=tokenizer, **where)
        return self.processor
