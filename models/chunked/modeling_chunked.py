"""The chunked-image retrieval model: a page goes through a Qwen-VL backbone once, and each band becomes a vector."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, BatchFeature, PreTrainedModel
from transformers.utils import ModelOutput, can_return_tuple

from ...processors.call_arguments import image_list
from ...processors.media.image_reading import ImageSource
from ...processors.processing_chunked import ChunkedImageProcessor
from ...utils.checks import InputError, positive
from ..batching import beside_position_embeddings, own_precision
from ..common.own_processor import OwnProcessorMixin
from ..pruning.methods import Pruning
from ..pruning.settings import PruningSettings
from ..qwen_vl.cell_encoding import encode_cells
from ..vision.attention_stats import qwen_attention_stats
from ..vision.image_output import LeanImageOutput, features_for_tokens, in_columns, require_matching_images
from ..vision.tower_settings import EncoderSettings
from .bands import find_blank, score_pages, shorten_page, to_int8
from .configuration_chunked import ChunkedImageConfig

Pages = ImageSource | Sequence[ImageSource]


@dataclass
class ChunkedImageOutput(ModelOutput):
    """After pruning, the last four are of the shortened rows, which are padded on the right."""

    embeddings: Tensor | None = None  # (batch, bands, size) in float32, before the step to int8; zeros on padding
    chunk_mask: Tensor | None = None  # (batch, bands)
    last_hidden_state: Tensor | None = None  # (batch, length, hidden)
    attention_mask: Tensor | None = None  # (batch, length)
    chunk_token_spans: Tensor | None = None  # (batch, bands, 2)
    columns: Tensor | None = None  # (batch, length), where each token stood in the input


class ChunkedImageModel(OwnProcessorMixin, PreTrainedModel):
    """Has the tensors of the stock backbone, and `contextual_projection`. It takes `ChunkedImageProcessor`'s output."""

    config: ChunkedImageConfig
    processor_class = ChunkedImageProcessor
    input_modalities = ["image", "text"]
    supports_gradient_checkpointing = True
    _keep_in_fp32_modules_strict = ["contextual_projection"]
    _supports_flash_attn = True
    _supports_sdpa = True
    _supports_attention_backend = True

    score = staticmethod(score_pages)

    def __init__(self, config: ChunkedImageConfig) -> None:
        super().__init__(ChunkedImageConfig.from_stock(config))
        parts = {"text_config": config.text_config, "vision_config": config.vision_config}
        attention = {name: part._attn_implementation for name, part in parts.items()}
        backbone = AutoConfig.for_model(config.backbone_type, **parts)
        stock = AutoModel.from_config(backbone, attn_implementation=attention)
        self.visual, self.language_model = stock.visual, stock.language_model
        width = config.text_config.hidden_size
        self.contextual_projection = nn.Linear(width, config.embedding_dim or width, bias=False)
        self.post_init()

    def get_image_features(
        self, pixel_values: Tensor, image_grid_thw: Tensor, output_attention_stats: bool = False
    ) -> LeanImageOutput:
        """In `pooler_output`, each page's tokens, with Qwen3-VL's deepstack features concatenated."""
        features, attention_stats = [], []
        for pixels, grid in zip(_by_page(pixel_values, image_grid_thw), image_grid_thw[:, None], strict=True):
            options = {"output_hidden_states": output_attention_stats, "return_dict": True}
            seen = self.visual(pixels.to(self.visual.dtype), beside_position_embeddings(grid, self.visual), **options)
            features.append(torch.cat([seen.pooler_output, *(seen.get("deepstack_features") or ())], dim=1))
            if output_attention_stats:
                attention_stats.append(qwen_attention_stats(self.visual, seen.hidden_states[-2], grid))
        return LeanImageOutput(pooler_output=features, attention_stats=attention_stats or None)

    def _with_pixelprune(
        self, pixel_values: Tensor, grids: Tensor, visual: Tensor, spans: Tensor, settings: EncoderSettings
    ) -> LeanImageOutput:
        """A band needs a token to make its vector from, so its first one stays."""
        starts = torch.zeros_like(visual).scatter(1, spans[..., 0].to(visual.device), True)
        pages = zip(_by_page(pixel_values, grids), grids[:, None], starts, visual, strict=True)
        outputs = [
            encode_cells(self.visual, pixels, grid, False, settings, own[mask]) for pixels, grid, own, mask in pages
        ]
        return LeanImageOutput.concatenate(outputs)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        chunk_token_spans: Tensor | None = None,
        chunk_mask: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        pruning: Pruning | None = None,
        image_outputs: LeanImageOutput | None = None,
        **kwargs: object,
    ) -> ChunkedImageOutput:
        """Without spans, as for queries, each row gives one vector. The two kinds of type ids are not read.

        Args:
            pruning: Settings for this call, in place of the config's.
            image_outputs: The result of `get_image_features` for these pixels, if it is at hand.
        """
        settings, states = self.config.pruning_settings(pruning), self.language_model.embed_tokens(input_ids)
        width, visual = states.shape[-1], (input_ids == self.config.image_token_id).to(states.device)
        real = torch.ones_like(visual) if attention_mask is None else attention_mask.to(states.device).bool()
        columns, spans = torch.arange(real.shape[1], device=real.device).expand_as(real), chunk_token_spans
        if spans is not None and chunk_mask is not None:
            spans = spans * chunk_mask[..., None]
        if pixel_values is None:
            require_matching_images(visual, [])
        else:
            position_ids, spans, image_grid_thw = _checked(position_ids, spans, image_grid_thw, len(states))
            with_stats = settings.needs_attention_stats
            if settings.tower is None:
                images = image_outputs or self.get_image_features(pixel_values, image_grid_thw, with_stats)
            elif image_outputs is None:
                encoder = EncoderSettings(settings.tower, attention_stats=with_stats)
                images = self._with_pixelprune(pixel_values, image_grid_thw, visual, spans, encoder)
            else:
                raise InputError(
                    "PixelPrune acts before the vision encoder, so it cannot use image_outputs. Leave them out."
                )
            features = features_for_tokens(visual, images.pooler_output).to(states)
            states = pad(states, (0, features.shape[1] - width)).masked_scatter(visual[..., None], features)
            if settings.prunes:
                blank = _blank(visual, pixel_values, image_grid_thw, images) if settings.skip_blank else None
                shown = in_columns(visual, images.shown) if images.shown else visual
                attention_stats = in_columns(visual, images.attention_stats) if images.attention_stats else None
                states, columns, real, spans = _pruned(
                    settings, states, width, real & (shown | ~visual), spans, blank, attention_stats
                )
                position_ids = position_ids.to(columns.device).gather(2, columns.expand(3, -1, -1))
                visual = visual.gather(1, columns) & real
        if states.shape[-1] > width:
            kwargs |= {"visual_pos_masks": visual, "deepstack_visual_embeds": [*states[visual].split(width, 1)[1:]]}
        hidden = self.language_model(
            inputs_embeds=states[..., :width],
            attention_mask=real,
            position_ids=(real.cumsum(1) - 1).clamp(min=0) if position_ids is None else position_ids,
            **{"use_cache": False, **kwargs, "return_dict": True},
        ).last_hidden_state
        embeddings, is_band = self._pooled(hidden, real, spans)
        return ChunkedImageOutput(embeddings, is_band, hidden, real, spans, columns)

    def _pooled(self, hidden: Tensor, real: Tensor, spans: Tensor | None) -> tuple[Tensor, Tensor]:
        inside = real.to(hidden.device)[:, None]  # (batch, bands, length)
        if spans is not None:
            columns, spans = torch.arange(hidden.shape[1], device=hidden.device), spans.to(hidden.device)
            inside = inside & (spans[..., :1] <= columns) & (columns < spans[..., 1:])
        with own_precision(hidden.device):
            sums = inside.float() @ hidden.float().masked_fill(~inside.any(1)[..., None], 0)
            means, stored = sums / inside.sum(2, keepdim=True).clamp(min=1), self.contextual_projection.weight.dtype
            dtype = stored if stored in (torch.float16, torch.bfloat16, torch.float64) else means.dtype  # or quantized
            return self.contextual_projection(means.to(dtype)).float(), inside.any(2)

    def prepare_images(self, images: Pages, **options: int | None) -> BatchFeature:
        """The processor's output, on the model's device. `options` are `chunks`, `min_pixels` and `max_pixels`."""
        batch = self.own_processor()(images=images, **options)
        batch.update(self.on_device(batch))
        return batch

    def encode_images(
        self,
        images: Pages,
        batch_size: int = 4,
        normalize_embeddings: bool = False,
        *,
        int8: bool = True,
        pruning: Pruning | None = None,
        **options: int | None,
    ) -> list[np.ndarray]:
        """An array (bands, size) for each image.

        Args:
            normalize_embeddings: Scale each vector to length 1, as float32, after the step to int8.
            int8: Give round(127 tanh(x)). Without it, x as float32.
            **options: For `prepare_images`.
        """

        def prepare(part: list[ImageSource]) -> Mapping[str, object]:
            return {**self.prepare_images(part, **options), "pruning": pruning}

        return self._encoded(image_list(images), prepare, batch_size, normalize_embeddings, int8)

    def encode_queries(
        self,
        queries: str | Sequence[str],
        batch_size: int = 32,
        normalize_embeddings: bool = False,
        *,
        int8: bool = True,
    ) -> np.ndarray:
        """(queries, size), from a string or a list of them. The options are those of `encode_images`."""
        texts, prepare = [queries] if isinstance(queries, str) else [*queries], self.own_processor().prepare_queries
        return np.concatenate(self._encoded(texts, prepare, batch_size, normalize_embeddings, int8))

    def encode(
        self,
        documents: Sequence[str | Sequence[str]],
        batch_size: int = 8,
        normalize_embeddings: bool = False,
        *,
        int8: bool = True,
    ) -> list[np.ndarray]:
        """For text: each document is a list of chunks, and gives an array (chunks, size)."""
        listed, prepare = [documents] if isinstance(documents, str) else [*documents], self.own_processor()
        return self._encoded(listed, prepare.prepare_documents, batch_size, normalize_embeddings, int8)

    @torch.no_grad()
    def _encoded(
        self, items: Sequence[object], prepare: Callable[..., Mapping], batch_size: int, normalized: bool, int8: bool
    ) -> list[np.ndarray]:
        if not items:
            raise InputError("There is nothing to encode. Give at least one image or text.")
        arrays, size = [], positive("batch_size", batch_size, 1)
        for start in range(0, len(items), size):
            try:
                inputs = prepare(items[start : start + size])
            except InputError as error:
                raise InputError(
                    f"In the batch that starts at item {start}: {error}" if start else str(error)
                ) from error
            outputs = self(**self.on_device(inputs))
            if not outputs.embeddings.isfinite().all():
                raise InputError(f"The model's output is not finite in {self.dtype}. Load it in float32 or bfloat16.")
            vectors = to_int8(outputs.embeddings) if int8 else outputs.embeddings
            vectors = normalize(vectors.float(), dim=-1) if normalized else vectors
            arrays += [own[real].cpu().numpy() for own, real in zip(vectors, outputs.chunk_mask, strict=True)]
        return arrays


def _by_page(pixel_values: Tensor, grids: Tensor) -> tuple[Tensor, ...]:
    return pixel_values.split(grids.prod(1).tolist())


def _checked(positions: Tensor | None, spans: Tensor | None, grids: Tensor | None, rows: int) -> tuple[Tensor, ...]:
    if positions is None or spans is None or grids is None or len(grids) != rows or positions.shape[:2] != (3, rows):
        raise InputError(
            "Pages need position_ids, chunk_token_spans and image_grid_thw, with one page in each row. "
            "Pass the processor's whole output."
        )
    if positions.dtype in (torch.float16, torch.bfloat16):
        raise InputError(f"position_ids are {positions.dtype}, which loses their halves. Use the batch's own .to().")
    return positions, spans, grids


def _blank(visual: Tensor, pixel_values: Tensor, grids: Tensor, images: LeanImageOutput) -> Tensor:
    pages = zip(_by_page(pixel_values, grids), images.pooler_output, strict=True)
    return in_columns(visual, [find_blank(pixels, len(tokens)) for pixels, tokens in pages])


def _pruned(
    settings: PruningSettings,
    states: Tensor,
    width: int,
    real: Tensor,
    spans: Tensor,
    blank: Tensor | None,
    attention_stats: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortened rows, their columns, which of those are real, and their spans."""
    rows, new_spans = [], torch.zeros_like(spans)
    for index, own in enumerate(spans.tolist()):
        bands = [(start, end) for start, end in own if end > start]
        extras = (None if values is None else values[index] for values in (blank, attention_stats))
        rows.append(shorten_page(settings, states[index], width, real[index], bands, *extras))
        new_spans[index, spans[index, :, 1] > spans[index, :, 0]] = spans.new_tensor(rows[-1].spans)
    columns = pad_sequence([row.columns for row in rows], True, -1)
    return pad_sequence([row.states for row in rows], True), columns.clamp(min=0), columns >= 0, new_spans
