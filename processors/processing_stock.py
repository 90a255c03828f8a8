"""What `auto_map` names for a stock processor, so that loading it first also checks the libraries' versions."""

import os

import transformers
from transformers import ProcessorMixin


class StockProcessor:
    """Loads transformers' own class. Named in `auto_map` directly, that would be treated and saved as remote code."""

    @classmethod
    def register_for_auto_class(cls) -> None:
        """There is no code to save with the processor."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: object) -> ProcessorMixin:
        stored, _ = ProcessorMixin.get_processor_dict(pretrained_model_name_or_path, **kwargs)
        return getattr(transformers, stored["processor_class"]).from_pretrained(pretrained_model_name_or_path, **kwargs)
