"""Generating from a prompt with Boolean operators."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, PreTrainedModel, StoppingCriteriaList
from transformers.generation import BaseStreamer

from ..models.batching import input_device
from ..models.pruning.methods import Pruning
from ..models.pruning.settings import PruningSettings
from ..processors.control_tokens import TextProcessor, tokenizer_of
from ..processors.media.image_reading import ImageSource
from ..utils.checks import InputError, require_count
from .distributions import OVERLAP_FACTOR, Merger
from .expansion import MAX_DEPTH, MAX_VARIANTS, PromptArray, expand
from .image_operands import ImageEncoder, Picture, PrunedImage, check_names, read_operand
from .lexing import Placeholder
from .model_facts import SpecialIds, is_causal_lm, is_lean, new_tokens, room_after, vocabulary_size
from .sampling import Decoder, banned_ids, logits_processors, streaming
from .thinking import Thinker, default_marker
from .variant_reader import VariantReader
from .variant_rows import TokenizedVariant, VariantTokenizer

Images = Mapping[str, ImageSource | PrunedImage]


class PromptArrayGenerator:
    """Expands a prompt into variants, and decodes from the merge of their next-token distributions.

    Args:
        model: A causal language model of transformers, or one of leanvlm's models.
        tokenizer: Its tokenizer. Images need its processor instead.
        bos_token_id: Like the other two ids, by default the model's. `eos_token_id` may be a list.
        use_cache: Affects only the speed.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: TextProcessor,
        bos_token_id: int | None = None,
        pad_token_id: int | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        use_cache: bool = True,
    ) -> None:
        if not is_causal_lm(model):
            raise InputError(f"A {type(model).__name__} is no causal language model. Load one that has a head.")
        self.model, self.processor, self.tokenizer = model, tokenizer, tokenizer_of(tokenizer)
        self.bos_token_id, self.pad_token_id, self.eos_token_id = bos_token_id, pad_token_id, eos_token_id
        self.use_cache = use_cache

    @property
    def special(self) -> SpecialIds:
        return SpecialIds.of(self.model, self.tokenizer, self.bos_token_id, self.pad_token_id, self.eos_token_id)

    @torch.no_grad()
    def __call__(
        self,
        prompt: str,
        chat_mode: bool = False,
        chat_mode_think_first: bool = False,
        chat_mode_max_thought_length: int = 2000,
        num_return_sequences: int = 1,
        max_length: int | None = None,
        do_sample: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        bad_words: Sequence[str] | None = None,
        bad_words_ids: Sequence[Sequence[int]] | None = None,
        overlap_factor: float = OVERLAP_FACTOR,
        output_token_ids: bool = False,
        verbose: bool = False,
        *,
        images: Images | None = None,
        pruning: Pruning | None = None,
        plausibility: float | None = None,
        chat_mode_answer_marker: str | None = None,
        streamer: BaseStreamer | None = None,
        max_variants: int = MAX_VARIANTS,
        max_depth: int = MAX_DEPTH,
    ) -> list[str] | Tensor:
        """A list of continuations, without prompt and thoughts. docs/systems/prompt-arrays.md has the language.

        Args:
            chat_mode: Wrap each variant in the chat template, as a user turn.
            chat_mode_think_first: Let each variant generate its own reasoning, up to `chat_mode_answer_marker`.
            max_length: The most *new* tokens. By default what the generation config allows, or else 64.
            temperature: Like the three options after it, off if `None`, and applied after merging.
            overlap_factor: How much of what two operands agree on `|` takes away.
            output_token_ids: Return a tensor (num_return_sequences, steps), padded after EOS.
            verbose: Print the variants, the operations and the thoughts.
            images: What `<image:NAME>` stands for. A `PrunedImage` has its own settings in place of `pruning`.
            plausibility: `~` and `/` keep only tokens with this share of their left operand's largest probability.
            streamer: One of transformers' streamers. It gets the merged tokens.

        Raises:
            InputError: For any bad argument, before the model runs.
        """
        require_count("num_return_sequences", num_return_sequences)
        with streaming(streamer, num_return_sequences):
            check_names(images)
            array = expand(prompt, images, max_variants=max_variants, max_depth=max_depth)
            merge = Merger(array.operations, overlap_factor, plausibility)
            banned = banned_ids(self.tokenizer, vocabulary_size(self.model), bad_words, bad_words_ids)
            process = logits_processors(do_sample, temperature, top_k, top_p, repetition_penalty, banned)
            thinker = None
            if chat_mode_think_first:
                thinker = self._thinker(chat_mode, chat_mode_answer_marker, chat_mode_max_thought_length)
            if max_length is not None:
                require_count("max_length", max_length, least=0)
            if verbose:
                print(array, *array.operations, sep="\n")
            rows = self.rows(array, chat_mode, images, pruning, reserved=len(thinker.marker_ids) if thinker else 0)
            wanted = new_tokens(self.model, max_length, max(len(row.ids) for row in rows))
            if thinker is not None:
                for slot, row in enumerate(rows):
                    rows[slot] = row = thinker.think(row, wanted)
                    if verbose:
                        print(f"thought {slot}: {self.tokenizer.decode([*row.ids[row.prompt_length :]])!r}")
            decoder = Decoder(merge, process, StoppingCriteriaList(), do_sample, self.special.pad, streamer)
            tokens = self._decode(decoder, rows, num_return_sequences, wanted)
        return tokens if output_token_ids else [self._text(ids) for ids in tokens.tolist()]

    def rows(
        self,
        array: PromptArray,
        chat_mode: bool = False,
        images: Images | None = None,
        pruning: Pruning | None = None,
        reserved: int = 0,
    ) -> list[TokenizedVariant]:
        """The variants as the model reads them. The encoder runs only if each fits, with `reserved` tokens to spare."""
        encoder = ImageEncoder(self.model, self.processor)
        operands = self._operands(array, images, pruning)
        maker = VariantTokenizer(self.processor, self.special, chat_mode, operands, encoder)
        made = {variant: maker.row(variant) for variant in dict.fromkeys(array.variants)}
        room_after(self.model, max(len(row.ids) for row in made.values()) + reserved)
        for variant in sorted(made, key=lambda one: not getattr(made[one].settings, "needs_attention_stats", False)):
            if (row := made[variant]).settings is not None:
                made[variant] = replace(row, encoded=encoder.encode(row.pictures, row.settings))
        return [made[variant] for variant in array.variants]

    def _operands(
        self, array: PromptArray, images: Images | None, pruning: Pruning | None
    ) -> dict[str, tuple[Picture, PruningSettings]]:
        names = {piece.name for variant in array.variants for piece in variant if isinstance(piece, Placeholder)}
        if (names or pruning is not None) and not is_lean(self.model):
            raise InputError(
                f"Images and pruning need one of leanvlm's models; got a {type(self.model).__name__}. Load a "
                'vision-language model with leanvlm.load; with pruning={"method": "none"} it equals the stock one.'
            )
        if names and self.processor is self.tokenizer:
            raise InputError("Images need the model's processor. Pass it in place of the tokenizer.")
        if pruning is not None:
            self.model.config.pruning_settings(pruning)
        given = images or {}
        if unused := [name for name in given if name not in names]:
            warnings.warn(f"The prompt has no <image:{unused[0]}>, so the model does not see that image.", stacklevel=2)
        return {name: read_operand(given[name], self.model.config, pruning) for name in given if name in names}

    def _thinker(self, chat_mode: bool, marker: str | None, max_length: int) -> Thinker:
        if not chat_mode:
            raise InputError("chat_mode_think_first needs chat_mode. Turn both on, or neither.")
        marker = default_marker(self.tokenizer) if marker is None else marker
        return Thinker(self.model, self.tokenizer, self.special, self.use_cache, marker, max_length)

    def _decode(self, decoder: Decoder, rows: Sequence[TokenizedVariant], sequences: int, wanted: int) -> Tensor:
        special, length = self.special, len(rows[0].ids)
        steps = min(wanted, room_after(self.model, max(len(row.ids) for row in rows)) or wanted)
        stops = [MaxLengthCriteria(length + steps), *([EosTokenCriteria(list(special.eos))] if special.eos else [])]
        reader = VariantReader(self.model, rows, sequences, special.pad, self.use_cache)
        ids = torch.tensor([rows[0].ids], device=input_device(self.model)).repeat(sequences, 1)
        for step in replace(decoder, is_done=StoppingCriteriaList(stops)).steps(reader, ids) if steps else ():
            ids = step.ids
        if ids.shape[1] - length == steps < wanted:
            warnings.warn(f"The model's context was full after {steps} new tokens.", stacklevel=2)
        return ids[:, length:]

    def _text(self, ids: list[int]) -> str:
        ends = self.special.eos
        answer = list(takewhile(lambda token: token not in ends, ids))
        return str(self.tokenizer.decode(answer, skip_special_tokens=True, clean_up_tokenization_spaces=False))
