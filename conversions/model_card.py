"""The README.md of a converted repository."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from .loading import Source

CARRIED_OVER = ("license", "license_name", "license_link", "language", "datasets")

TEXT = """---
{metadata}
---

# {name}

{origin} with visual-token pruning, converted by leanvlm {version}. The weights are unchanged, and their licence
applies. The code in this repository prunes while the prompt is read; it needs torch and transformers 5.27 or later,
but not leanvlm.

```python
from transformers import AutoModelForImageTextToText, AutoProcessor

repository = "{name}"  # this folder, or its Hub id
processor = AutoProcessor.from_pretrained(repository, trust_remote_code=True)
model = AutoModelForImageTextToText.from_pretrained(repository, trust_remote_code=True)

content = [{{"type": "image", "path": "photo.png"}}, {{"type": "text", "text": "What is in this picture?"}}]
chat = [{{"role": "user", "content": content}}]
inputs = processor.apply_chat_template(
    chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
output = model.generate(**inputs.to(model.device, model.dtype), max_new_tokens=32)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```

## Pruning

```json
{settings}
```

{method}

Pass other settings to `generate` as `pruning={{...}}`, or `pruning={{"method": "none"}}` for the original model.
Pruning can cost right answers, most of all about text. Converting does not measure that; `leanvlm eval` does, on your
own images.
"""


def model_card(name: str, source: Source, source_card: str | None, config: Any) -> str:
    """The card's text. It names a source on the Hub, but never a local path."""
    inherited = _metadata(source_card)
    is_local = Path(source).is_dir()
    metadata = ModelCardData(
        base_model=inherited.get("base_model") if is_local else str(source),
        library_name="transformers",
        pipeline_tag="image-text-to-text",
        tags=["leanvlm", "token-pruning"],
        **{key: inherited[key] for key in CARRIED_OVER if key in inherited},
    )
    settings = config.pruning_settings()
    return TEXT.format(
        metadata=metadata.to_yaml(),
        name=name,
        origin=f"A `{config.stock_model_type}` model" if is_local else f"[{source}](https://huggingface.co/{source})",
        version=version("leanvlm"),
        settings=json.dumps(settings.to_dict(), indent=2),
        method=" ".join((type(settings).__doc__ or "").partition("Args:")[0].split()),  # its summary and its paper
    )


def _metadata(card: str | None) -> dict[str, Any]:
    if card is None:
        return {}
    return ModelCard(
        Path(card).read_text(encoding="utf-8-sig", errors="replace"), ignore_metadata_errors=True
    ).data.to_dict()
