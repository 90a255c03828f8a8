"""What our processors share: they are saved with their code and a format version."""

import os
from pathlib import Path
from typing import Any

from transformers import ProcessorMixin

from ..models.common.flat_code import write_flat_code

PROCESSOR_FORMAT = 1


class ShippedProcessor(ProcessorMixin):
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

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        if self._auto_class is None:  # code that came from a repository is flat already, and transformers copies it
            ours = next(kind for kind in type(self).__mro__ if ShippedProcessor in kind.__bases__)
            self.auto_map = {"AutoProcessor": f"{ours.__module__.rpartition('.')[2]}.{ours.__name__}"}
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            write_flat_code(ours.__module__, Path(save_directory))
        return super().save_pretrained(os.fspath(save_directory), *args, **kwargs)
