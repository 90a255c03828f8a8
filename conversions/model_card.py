"""The README.md of a converted repository."""

import ast
import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import ModelCard, ModelCardData

from ..models.chunked.configuration_chunked import ChunkedImageConfig
from ..models.common.configuration_pruned import PrunedConfigMixin
from ..utils.version_check import SUPPORTED
from .hub_source import Source, find_file, with_options
from .loading import quant_method
from .processor_loading import packages_for_video

CARRIED_OVER = ("license", "license_name", "license_link", "language", "datasets")
NEEDS_TRAINING = "The projector is new and needs training. Until it is trained, answers about images mean nothing."
NOT_FOR_RETRIEVAL = "This model is not trained for retrieval. Until it is, its search results mean little."
ANY_DTYPE = 'Many CPUs only emulate half precision, which is slow. On those, load the model with `dtype="float32"`.'
QUANTIZED = "The weights are quantized with {}. Loading them needs its package and accelerate. Pass no other `dtype`."
CHOOSES_TILES = "The processor leaves out tiles by these settings, so first set `processor.tower = None`.\n"

SOURCE = """repository = "{name}"  # this folder, or its Hub id
revision = "{revision}"  # on the Hub, the commit whose code you have read; a folder ignores it"""
NO_COMMIT = "COMMIT"
CODE_TEXT = """
## Code

`trust_remote_code=True` runs these {count} files with your rights. The others are weights, settings and text.
Pin `revision`, so that no later commit changes what you run.
With leanvlm installed, `leanvlm.load` runs none of them.

| File | Job |
|---|---|
{rows}
"""
RETRIEVAL_TEXT = """---
{metadata}
---

# {name}

{warning}{origin} as a chunked-image retrieval model, converted by leanvlm {version}. Its licence applies. A page goes
through the model once, and each of its horizontal bands becomes a vector. The code in this repository does not need
leanvlm, only torch, Pillow, einops and `{transformers}`.

```python
from transformers import AutoModel

{source}
model = AutoModel.from_pretrained(repository, revision=revision, trust_remote_code=True)
pages = model.encode_images(["page.png"])  # for each page, an int8 array (bands, size)
print(model.score(model.encode_queries(["total amount due"]), pages))
```

{quantized}Pages are pruned by these settings. `encode_images` takes others as `pruning={{...}}`.

```json
{settings}
```
"""

AUDIO_TEXT = """
The model also takes audio, and has `chat`. Audio other than WAV needs PyAV (`pip install av`).

```python
print(model.chat([{"role": "user", "content": {"image": "photo.png", "audio": "question.wav"}}], max_new_tokens=32))
```

leanvlm has run this architecture with random weights only. Its prompt format follows public code, and not the
original's own processor, so check some answers before you rely on it.
"""

TEXT = """---
{metadata}
---

# {name}

{introduction}

The code in this repository prunes while the prompt is read. It does not need leanvlm, only
{packages} and `{transformers}`.

```python
from transformers import AutoModelForImageTextToText, AutoProcessor

{source}
processor = AutoProcessor.from_pretrained(repository, revision=revision, trust_remote_code=True)
model = AutoModelForImageTextToText.from_pretrained(repository, revision=revision, trust_remote_code=True)

content = [{{"type": "image", "path": "photo.png"}}, {{"type": "text", "text": "What is in this picture?"}}]
chat = [{{"role": "user", "content": content}}]
inputs = processor.apply_chat_template(
    chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
output = model.generate(**inputs.to(model.device, model.dtype), max_new_tokens=32)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```

{dtype}
{audio}
## Pruning

```json
{settings}
```

{method}

Pass other settings to `generate` as `pruning={{...}}`, or `pruning={{"method": "none"}}` for the original model.
{processor}\
Pruning can cost right answers, most of all about text. Converting does not measure that; `leanvlm eval` does, on your
own images.
"""


def write_card(folder: Path, text: str) -> None:
    """The text, and what each of the folder's Python files is for."""
    files = sorted(folder.glob("*.py"))
    jobs = [(ast.get_docstring(ast.parse(file.read_bytes())) or "").partition("\n")[0] for file in files]
    rows = "\n".join(f"| `{file.name}` | {job} |" for file, job in zip(files, jobs, strict=True))
    (folder / "README.md").write_text(text + CODE_TEXT.format(count=len(files), rows=rows), encoding="utf-8")


def pinned(card: str, repository: str, commit: str) -> str:
    """The card, with an example that loads this commit from the Hub."""
    lines = SOURCE.format(name=repository, revision=commit)
    return re.sub(r'^repository = ".*\nrevision = ".*', lambda _: lines, card, flags=re.MULTILINE)


def model_card(name: str, source: Source, config: PrunedConfigMixin, remark: str = "") -> str:
    """The card's text. It names a source on the Hub, but never a local path."""
    card = read_card(source)
    warning = f"**{NEEDS_TRAINING}**\n\n" * (NEEDS_TRAINING in card.text)
    return _written(
        name,
        config,
        f"{warning}{_link(source, f'A `{config.stock_model_type}` model')} with visual-token pruning, converted by "
        f"leanvlm {version('leanvlm')}. The weights are unchanged, and their licence applies. {remark}".strip(),
        **_inherited(source, card),
    )


def assembled_card(name: str, vision: Source, text: Source, config: PrunedConfigMixin) -> str:
    """The card of a new SmallVLM. It names a licence only if both parts have the same."""
    one, other = (read_card(source).data.get("license") for source in (vision, text))
    return _written(
        name,
        config,
        f"**{NEEDS_TRAINING}**\n\nA SmallVLM with visual-token pruning, assembled by leanvlm {version('leanvlm')} from "
        f"{_link(vision, 'a SigLIP2 NaFlex model')} and {_link(text, 'a Llama')}. Their weights are unchanged but for "
        "the new tokens' embeddings, and both licences apply. To train it, see leanvlm's `SmallVLMCollator`.",
        base_model=[str(source) for source in (vision, text) if not Path(source).is_dir()] or None,
        license=one if one == other != "other" else None,
    )


def retrieval_card(name: str, source: Source, config: ChunkedImageConfig, is_stock: bool) -> str:
    card = read_card(source)
    is_untrained = is_stock or NOT_FOR_RETRIEVAL in card.text
    return RETRIEVAL_TEXT.format(
        metadata=_metadata("visual-document-retrieval", **_inherited(source, card)),
        name=name,
        source=SOURCE.format(name=name, revision=NO_COMMIT),
        warning=f"**{NOT_FOR_RETRIEVAL}**\n\n" * is_untrained,
        quantized=f"{QUANTIZED.format(method)}\n\n" if (method := quant_method(config)) else "",
        origin=_link(source, f"A `{config.backbone_type}` model"),
        version=version("leanvlm"),
        transformers=SUPPORTED,
        settings=json.dumps(config.pruning, indent=2),
    )


def _written(name: str, config: PrunedConfigMixin, introduction: str, **known: object) -> str:
    settings = config.pruning_settings()
    return TEXT.format(
        metadata=_metadata("image-text-to-text", **known),
        name=name,
        source=SOURCE.format(name=name, revision=NO_COMMIT),
        introduction=introduction,
        packages=", ".join(["torch", "Pillow", *config.packages, *packages_for_video(config.model_type)]),
        transformers=SUPPORTED,
        dtype=QUANTIZED.format(method) if (method := quant_method(config)) else ANY_DTYPE,
        processor=CHOOSES_TILES if settings.tower and settings.tower.in_processor else "",
        audio=AUDIO_TEXT * config.supports_audio,
        settings=json.dumps(settings.to_dict(), indent=2),
        method=" ".join((type(settings).__doc__ or "").partition("Args:")[0].split()),  # its summary and its paper
    )


def _metadata(task: str, **known: Any) -> str:
    tags = ["leanvlm", "token-pruning"]
    return ModelCardData(library_name="transformers", pipeline_tag=task, tags=tags, **known).to_yaml()


def _inherited(source: Source, card: ModelCard) -> dict[str, object]:
    theirs = card.data.to_dict()
    base_model = theirs.get("base_model") if Path(source).is_dir() else str(source)
    return {"base_model": base_model, **{key: theirs[key] for key in CARRIED_OVER if key in theirs}}


def _link(source: Source, if_local: str) -> str:
    revision = with_options(source).options.get("revision")
    tree = f"/tree/{quote(revision, safe='')}" if revision else ""
    return if_local if Path(source).is_dir() else f"[{source}](https://huggingface.co/{source}{tree})"


def read_card(source: Source) -> ModelCard:
    """The source's model card, or an empty one if it has none."""
    card = find_file(source, "README.md")
    text = "---\n{}\n---\n" if card is None else Path(card).read_text(encoding="utf-8-sig", errors="replace")
    return ModelCard(text, ignore_metadata_errors=True)
