"""What `auto_map` names for a stock processor, so that loading it first also checks the libraries' versions."""

import os

import transformers
from transformers import ProcessorMixin


class StockProcessor:
    """Gives transformers' own class. Named itself, that would be taken for remote code, and saved as such."""

    @classmethod
    def register_for_auto_class(cls) -> None:
        """There is no code to save with the processor."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: object) -> ProcessorMixin:
        stored, _ = ProcessorMixin.get_processor_dict(pretrained_model_name_or_path, **kwargs)
        return getattr(transformers, stored["processor_class"]).from_pretrained(pretrained_model_name_or_path, **kwargs)
