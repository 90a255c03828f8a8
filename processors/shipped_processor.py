"""What our processors share: they are saved with their code and a format version."""

import os
from typing import Any

from transformers import ProcessorMixin

from ..models.common.flat_code import ShipsCode

PROCESSOR_FORMAT = 1


class ShippedProcessor(ShipsCode, ProcessorMixin):
    """A processor whose saved folder loads through `AutoProcessor` where leanvlm is not installed."""

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "leanvlm_format": PROCESSOR_FORMAT}

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        values = dict(processor_dict)
        if (version := values.pop("leanvlm_format", PROCESSOR_FORMAT)) != PROCESSOR_FORMAT:
            raise ValueError(
                f"This processor is in leanvlm format {version!r}, and this code reads format {PROCESSOR_FORMAT}. "
                "Upgrade leanvlm."
            )
        return super().from_dict(values, **kwargs)

    @classmethod
    def _own_class(cls) -> type:
        return next(kind for kind in cls.__mro__ if ShippedProcessor in kind.__bases__)

    @property
    def code_module(self) -> str:
        return self._own_class().__module__

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        if self._auto_class is None:
            self.auto_map = {"AutoProcessor": f"{self.code_module.rpartition('.')[2]}.{self._own_class().__name__}"}
        self.save_code(save_directory)
        return super().save_pretrained(os.fspath(save_directory), *args, **kwargs)
