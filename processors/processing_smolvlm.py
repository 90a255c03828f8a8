"""SmolVLM2's stock processor without num2words, and for any mix of images and videos in a batch."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BaseImageProcessor, BatchFeature, PreTrainedTokenizerBase, ProcessorMixin
from transformers.image_utils import make_flat_list_of_images
from transformers.models.smolvlm import processing_smolvlm as stock
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from .number_words import in_words
from .stock_processors import WithVideo
from .video_processing import SmolVLMVideoProcessor

TOKENS = {  # unless the tokenizer names its own
    "fake_image_token": "<fake_token_around_image>",
    "image_token": "<image>",
    "end_of_utterance_token": "<end_of_utterance>",
    "global_image_token": "<global-img>",
    "video_token": "<video>",
}
USUAL_RATE = 24  # of a video without metadata
FURTHER_OUTPUTS = ("return_mm_token_type_ids", "return_text_replacement_offsets")
PER_TILE = ("pixel_values", "pixel_attention_mask")


class Item(NamedTuple):
    """One image or video."""

    outputs: dict[str, Tensor]  # without a batch dimension
    images: int = 1  # each frame counts as one


class SmolVLMProcessor(WithVideo, transformers.SmolVLMProcessor):
    """The stock class gives each video a row of `pixel_values`, and so loses the images beside it."""

    video_class = SmolVLMVideoProcessor

    def __init__(
        self,
        image_processor: BaseImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        video_processor: BaseVideoProcessor,
        image_seq_len: int = 169,
        chat_template: str | None = None,
        **kwargs: object,
    ) -> None:
        for name, usual in TOKENS.items():
            setattr(self, name, getattr(tokenizer, name, usual))
        self.image_token_id, self.image_seq_len = tokenizer.convert_tokens_to_ids(self.image_token), image_seq_len
        parts = image_processor, tokenizer, video_processor
        ProcessorMixin.__init__(self, *parts, chat_template=chat_template, **kwargs)

    def replace_video_token(self, video_inputs: Mapping[str, Any], video_idx: int, **kwargs: object) -> str:
        metadata: VideoMetadata = video_inputs["video_metadata"][video_idx]
        if metadata.fps is None:
            stock.logger.warning_once(f"A video has no video_metadata, so its times assume {USUAL_RATE} fps.")
            metadata.fps = USUAL_RATE
        times = [*map(int, metadata.timestamps)]
        duration = timedelta(seconds=times[-1] if metadata.duration is None else int(metadata.duration))
        tile = self.replace_image_token({"rows": [[0]], "cols": [[0]]}, 0)
        clocks = (stock.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{time // 60:02}:{time % 60:02}") for time in times)
        intro = stock.DEFAULT_VIDEO_INTRO.format(frame_count=in_words(len(times)), video_duration=duration)
        return intro + "".join(clock + tile for clock in clocks) + stock.DEFAULT_MEDIA_OUTTRO

    def __call__(self, images: Any = None, text: Any = None, videos: Any = None, **kwargs: Any) -> BatchFeature:
        """Each row of `pixel_values` has its prompt's tiles and frames, in their order."""
        if videos is None or text is None:
            return super().__call__(images, text, videos, **kwargs)
        images, text, videos, _ = self.prepare_inputs_layout(images, text, videos, **kwargs)
        self.validate_inputs(images, text, videos, **kwargs)
        options = self._merge_kwargs(tokenizer_init_kwargs=self.tokenizer.init_kwargs, **kwargs)
        pictures, image_texts = self._image_items(images, options["images_kwargs"])
        films, video_texts = self._process_videos(videos, **options["videos_kwargs"] | {"return_tensors": "pt"})
        places: Any  # for each row, its placeholders in order
        text, places = self.get_text_with_replacements(text, image_texts, video_texts)
        items = {"image": iter(pictures), "video": iter(_video_items(films))}
        pixels = _batched([[next(items[place["type"]]) for place in row] for row in places])
        extra = {"video_metadata": films["video_metadata"]} if kwargs.get("return_metadata") else {}
        data = {**self._tokenized(text, places, options), **pixels, **extra}
        tensor_type = options["text_kwargs"].get("return_tensors")
        return BatchFeature(data, tensor_type, skip_tensor_conversion=self.skip_tensor_conversion)

    def _tokenized(self, text: list[str], places: object, options: Mapping[str, Any]) -> dict[str, object]:
        own = {name: value for name, value in options["text_kwargs"].items() if name not in FURTHER_OUTPUTS}
        tokens = self.tokenizer(text, **own)
        self._check_special_mm_tokens(text, tokens, modalities=["image"])
        if options["return_mm_token_type_ids"]:
            tokens["mm_token_type_ids"] = self.create_mm_token_type_ids(tokens["input_ids"])
        return {
            **tokens,
            **({"text_replacement_offsets": places} if options["return_text_replacement_offsets"] else {}),
        }

    def _image_items(self, images: Any, options: dict[str, object]) -> tuple[list[Item], list[str]]:
        flat: Any = make_flat_list_of_images(images) if images is not None and any(map(len, images)) else []
        done = [self._process_images([image], **options | {"return_tensors": "pt"}) for image in flat]
        items = [Item({name: one[name][0] for name in (*PER_TILE, "tile_grids") if name in one}) for one, _ in done]
        return items, [text for _, (text,) in done]


def _video_items(videos: BatchFeature) -> list[Item]:
    """Without the frames that pad the shorter videos."""
    counts = [len(metadata.frames_indices) for metadata in videos["video_metadata"]]
    return [
        Item({name: videos[name][index, :count] for name in PER_TILE if name in videos}, count)
        for index, count in enumerate(counts)
    ]


def _batched(rows: Sequence[Sequence[Item]]) -> dict[str, Tensor]:
    """Zeros fill the shorter rows, and stand in `tile_grids` for the images that have none."""
    examples = {name: value for row in rows for item in row for name, value in item.outputs.items()}

    def joined(row: Sequence[Item], name: str, like: Tensor) -> Tensor:
        parts = (own[name] if name in own else like.new_zeros(images, *like.shape[1:]) for own, images in row)
        return torch.cat([like[:0], *parts])

    return {name: pad_sequence([joined(row, name, like) for row in rows], True) for name, like in examples.items()}
