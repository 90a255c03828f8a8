"""The base of our processors, which are saved with their code."""

import os
from collections.abc import Mapping
from typing import Self

from transformers import ProcessorMixin

from ..utils.flat_code import Folder, ShipsCode
from ..utils.migrations import FORMATS, upgraded


class ShippedProcessor(ShipsCode, ProcessorMixin):
    """A processor whose saved folder loads through `AutoProcessor` where leanvlm is not installed."""

    def to_dict(self) -> dict[str, object]:
        return {**super().to_dict(), "leanvlm_format": FORMATS["processor"]}

    @classmethod
    def from_dict(cls, processor_dict: Mapping[str, object], **kwargs: object) -> Self:
        values = upgraded("processor", dict(processor_dict), "This processor", "leanvlm_format")
        values.pop("leanvlm_format", None)
        return super().from_dict(values, **kwargs)

    @classmethod
    def _own_class(cls) -> type:
        return next(kind for kind in cls.__mro__ if ShippedProcessor in kind.__bases__)

    @property
    def code_module(self) -> str:
        return self._own_class().__module__

    def save_pretrained(self, save_directory: Folder, push_to_hub: bool = False, **kwargs: object) -> list[str]:
        if not self.is_flat:
            self.auto_map = {"AutoProcessor": f"{self.code_module.rpartition('.')[2]}.{self._own_class().__name__}"}
        self.save_code(save_directory)
        return super().save_pretrained(os.fspath(save_directory), push_to_hub, **kwargs)
