"""The reference processor's contract and values, and each of its faults put right."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoProcessor, BatchEncoding, PreTrainedTokenizerFast, Qwen2VLImageProcessorPil

from leanvlm import ChunkedImageProcessor, ImageEncodingConfig, ImageInputMapper
from tests.qwen_toys import WORDS, make_processor, page, tokenizer

SMALL, PAGES = ImageEncodingConfig(chunks=2, min_pixels=1024), [page(64, 96), page(96, 32)]
pytestmark = pytest.mark.filterwarnings("error")  # also of deprecated keywords


class TextProcessor:
    """Does what a stock Qwen-VL processor does, which cannot be built without torchvision."""

    vision_start_token, image_token, vision_end_token = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"

    def __init__(self, side="right", **options):
        self.image_processor, self.tokenizer = Qwen2VLImageProcessorPil(patch_size=16), tokenizer(side=side)
        self.options = options

    def __call__(self, text, images, size, return_mm_token_type_ids, **options):
        pixels = self.image_processor(images, size=size, return_tensors="pt")
        counts = (pixels["image_grid_thw"].prod(1) // 4).tolist()
        texts = [
            one.replace(self.image_token, self.image_token * count) for one, count in zip(text, counts, strict=True)
        ]
        tokens = self.tokenizer(texts, **options, **self.options)
        return {**tokens, **pixels, "mm_token_type_ids": (tokens["input_ids"] == 4).long()}


def mapper(prefix="[D] ", marker="<|chunk_sep|>", **options):
    processor = TextProcessor(**options)
    return ImageInputMapper(processor, processor.tokenizer, prefix, marker)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda side: SMALL.prepare(mapper(side=side), PAGES),
        lambda side: make_processor(side=side)(PAGES, chunks=2, min_pixels=1024),
    ],
    ids=["mapper", "processor"],
)
def test_two_small_pages_whatever_the_tokenizers_side(prepare, side):
    batch = prepare(side)
    assert isinstance(batch, BatchEncoding)
    assert batch["input_ids"].tolist() == [[2, 3, 4, 4, 4, 4, 6, 4, 4, 5], [2, 3, 4, 4, 4, 5, 0, 0, 0, 0]]
    assert batch["position_ids"].tolist() == [
        [[0, 1, 2, 2, 2, 2, 2, 2, 2, 5], [0, 1, 2, 2, 2, 5, 0, 0, 0, 0]],
        [[0, 1, 2, 2, 3, 3, 3.5, 4, 4, 5], [0, 1, 2, 2, 2, 5, 0, 0, 0, 0]],
        [[0, 1, 2, 3, 2, 3, 2.5, 2, 3, 5], [0, 1, 2, 3, 4, 5, 0, 0, 0, 0]],
    ]
    assert batch["chunk_token_spans"].tolist() == [[[2, 6], [7, 9]], [[2, 5], [0, 0]]]
    assert batch["chunk_mask"].tolist() == [[True, True], [True, False]]
    assert (batch["image_grid_thw"].tolist(), batch["pixel_values"].shape) == ([[1, 6, 4], [1, 2, 6]], (36, 1536))
    assert batch["attention_mask"].tolist() == [[1] * 10, [1] * 6 + [0] * 4]
    assert torch.equal(batch["mm_token_type_ids"], (batch["input_ids"] == 4).long())
    others = {"position_ids": torch.float32, "pixel_values": torch.float32, "chunk_mask": torch.bool}
    expected = dict.fromkeys(make_processor().model_input_names, torch.int64) | others
    assert {key: value.dtype for key, value in batch.items()} == expected


def test_the_native_batch_and_inserting_separators():
    native = SMALL.prepare_native_batch(mapper(return_token_type_ids=True), PAGES)
    assert native["chunk_token_spans"].tolist() == [[[2, 6], [6, 8]], [[2, 5], [0, 0]]]
    assert (native["input_ids"][0].tolist(), "position_ids" in native) == ([2, 3, 4, 4, 4, 4, 4, 4, 5], False)
    with pytest.raises(ValueError, match="needs position_ids"):
        SMALL.insert_native_separators(native, mapper())
    expected = SMALL.prepare(mapper(), PAGES)
    native["position_ids"] = expected["position_ids"][:, :, [0, 1, 2, 3, 4, 5, 7, 8, 9]].long()
    native["token_type_ids"] = native["attention_mask"] * 7
    assert SMALL.insert_native_separators(native, mapper()) is native
    assert native.pop("token_type_ids")[0].tolist() == [7] * 6 + [0] + [7] * 3
    torch.testing.assert_close(dict(native), dict(expected))


@pytest.mark.parametrize(
    ("size", "grid", "length", "spans", "heights", "width", "end"),
    [
        ((32, 32), [4, 4], 22, [[2, 6], [7, 11], [12, 16], [17, 21]], [2.5, 3.5, 4.5], 3.5, 6),
        ((640, 480), [15, 20], 310, [[2, 42], [43, 83], [248, 288], [289, 309]], [3.5, 5.5, 15.5], 11.5, 22),
        ((1240, 1754), [49, 35], 1725, [[2, 247], [248, 458], [1303, 1513], [1514, 1724]], [8.5, 14.5, 44.5], 19, 51),
    ],
)
def test_the_defaults(size, grid, length, spans, heights, width, end):
    batch = ImageEncodingConfig().prepare(mapper(), [Image.new("RGB", size)])
    separators = batch["position_ids"][:, 0, batch["input_ids"][0] == 6]
    assert ((batch["image_grid_thw"][0, 1:] // 2).tolist(), batch["input_ids"].shape[1]) == (grid, length)
    assert batch["chunk_token_spans"][0, [0, 1, -2, -1]].tolist() == spans
    assert (separators[1, [0, 1, -1]].tolist(), set(separators[2].tolist())) == (heights, {width})
    assert batch["position_ids"][:, 0, -1].tolist() == [end] * 3


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(4, 150), st.integers(4, 150)), min_size=1, max_size=3), st.integers(1, 12))
def test_bands_cover_each_token_once_and_separators_move_no_position(sizes, chunks):
    processor, pages = make_processor(4, min_pixels=64), [Image.new("RGB", size) for size in sizes]
    batch, whole = processor(pages, chunks=chunks), processor(pages, chunks=1)
    for row, (ids, size) in enumerate(zip(batch["input_ids"], sizes, strict=True)):
        spans, (rows, columns) = (
            batch["chunk_token_spans"][row, batch["chunk_mask"][row]],
            batch["image_grid_thw"][row, 1:] // 2,
        )
        assert [column for start, end in spans for column in range(start, end)] == (ids == 4).nonzero()[:, 0].tolist()
        heights = (spans.diff()[:, 0] / columns).tolist()
        assert heights == [rows // len(spans) + (band < rows % len(spans)) for band in range(min(chunks, rows))]
        others = batch["position_ids"][:, row, (ids != 6) & (ids != 0)]
        assert torch.equal(others, whole["position_ids"][:, row, whole["attention_mask"][row] == 1])
        boxes = processor.encoding(chunks=chunks).band_boxes(size, int(rows))
        assert (boxes[0][:2], boxes[-1][2:], all(top < bottom for _, top, _, bottom in boxes)) == ((0, 0), size, True)


def test_the_helpers_and_what_they_refuse():
    assert [band.tolist() for band in SMALL.chunk_indices(torch.arange(6), torch.tensor([1, 6, 4]), 2)] == [
        [0, 1, 2, 3],
        [4, 5],
    ]
    native, visual = torch.tensor([[1.0, 2, 2, 2, 3], [1, 2, 2, 3, 4], [1, 2, 3, 2, 2]]), torch.arange(5) > 0
    assert SMALL.boundary_positions(native, 3, visual).tolist() == [[2], [2.5], [2.5]]
    for call, reason in [
        *(
            (lambda start=start: SMALL.boundary_positions(native, start, visual), "two image tokens")
            for start in (0, 1, 5)
        ),
        *(
            (lambda start=start: SMALL.boundary_positions(native, start, visual), "adjacent rows of one frame")
            for start in (2, 4)
        ),
        (lambda: SMALL.chunk_indices(torch.arange(6), (2, 6, 4), 2), "one frame"),
        (lambda: SMALL.chunk_indices(torch.arange(6), (1, 5, 4), 2), "divide by 2"),
        (lambda: SMALL.chunk_indices(torch.arange(5), (1, 6, 4), 2), "has 6 tokens"),
        (lambda: mapper(prefix="[D]"), "prefix '.D.' is not in the vocabulary"),
        (lambda: mapper(marker="absent"), "one known token"),
        (lambda: mapper(marker="a b"), "one known token"),
        (lambda: mapper(marker="<|image_pad|>"), "image's own tokens"),
        (lambda: make_processor(query_prefix="[Q]"), "query prefix"),
        (lambda: SMALL.prepare(mapper(), []), "empty"),
        (lambda: SMALL.prepare(mapper(), [PAGES[0], page(402, 2)]), "Image 1 .*aspect ratio over 200"),
        (lambda: ImageEncodingConfig(chunks=2.5), "chunks must be a whole number"),
        (lambda: ImageEncodingConfig(chunks=0), "chunks must be"),
        (lambda: ImageEncodingConfig(min_pixels=0), "min_pixels must be"),
        (lambda: ImageEncodingConfig(min_pixels=9, max_pixels=8), "must not exceed"),
        (lambda: make_processor()(PAGES, "a"), "either images="),
        (lambda: make_processor()(text=["a", " "]), "Query 1 must be"),
        (lambda: make_processor()(text="a <|image_pad|>"), "Query 0 contains"),
        (lambda: make_processor(document_length=3).prepare_documents([["a", "b"]]), "has 4 tokens"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call()
    for frozen, name in ((SMALL, "chunks"), (mapper(), "tokenizer")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(frozen, name, 1)


def test_a_bare_image_a_path_and_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PAGES[0].save(tmp_path / "turned.jpg", exif=exif)
    with Image.open(tmp_path / "turned.jpg") as opened:
        for image in (opened, tmp_path / "turned.jpg", [str(tmp_path / "turned.jpg")]):
            assert SMALL.prepare(mapper(), image)["image_grid_thw"].tolist() == [[1, 4, 6]]


def test_fractional_positions_survive_half_precision():
    batch = make_processor()(Image.new("RGB", (32, 32 * 160))).to("cpu", torch.bfloat16)
    assert (batch["pixel_values"].dtype, batch["input_ids"].dtype) == (torch.bfloat16, torch.int64)
    assert batch["position_ids"][1, 0, batch["input_ids"][0] == 6][-1] == 141.5
    assert batch.to(device="meta", dtype=torch.float16)["position_ids"].is_meta


def test_queries_and_text_documents(side):
    processor = make_processor(side=side, query_length=4)
    assert processor(text=["a b", "c"])["input_ids"].tolist() == [[7, 8, 9], [7, 10, 0]]
    with pytest.warns(UserWarning, match="cut from 5 tokens to 4"):
        assert processor.prepare_queries("a b c d")["attention_mask"].tolist() == [[1] * 4]
    documents = processor.prepare_documents([["a b", "c"], "d"])
    assert documents["input_ids"].tolist() == [[2, 8, 9, 6, 10], [2, 11, 0, 0, 0]]
    assert documents["chunk_token_spans"].tolist() == [[[1, 3], [4, 5]], [[1, 2], [0, 0]]]


@pytest.fixture(scope="module")
def published():
    """Byte pairs, special prefixes and a marker that is only added, as in the published tokenizer."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(["the total, the total\n\n"], trainer)
    words = PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=[*WORDS[2:6], "[Q] "])
    words.add_tokens(["<|chunk_sep|>"])
    return ChunkedImageProcessor(Qwen2VLImageProcessorPil(), words)


PIECES = st.sampled_from(["the", " total", " ", "\n", ",", "30", "é", "北", "[Q] ", "[D] ", "<|image_pad|>"])


@settings(max_examples=60)
@given(st.lists(st.lists(PIECES, max_size=4).map("".join).filter(str.strip), min_size=1, max_size=3))
def test_a_text_document_is_tokenized_as_one_string(published, chunks):
    whole = published.tokenizer("[D] " + "<|chunk_sep|>".join(chunks), split_special_tokens=True)
    batch, start, spans = published.prepare_documents([chunks]), len("[D] "), []
    for chunk in chunks:
        inside = [at for at, (a, b) in enumerate(whole.encodings[0].offsets) if a < start + len(chunk) and b > start]
        spans.append([inside[0], inside[-1] + 1])
        start += len(chunk) + len("<|chunk_sep|>")
    assert (batch["input_ids"].tolist(), batch["chunk_token_spans"].tolist()) == ([whole["input_ids"]], [spans])


def test_only_pages_and_queries_start_with_a_special_token(published):
    batches = published(PAGES[0]), published(text="the [D] "), published.prepare_documents(["the"])
    starts = [published.tokenizer.convert_ids_to_tokens(batch["input_ids"][0, :4]) for batch in batches]
    assert [own[:2] for own in starts[:2]] == [["[D] ", "<|vision_start|>"], ["[Q] ", "the"]]
    assert starts[2] == ["[", "D", "]", "Ġthe"]
    for prepare in (published.prepare_queries, published.prepare_documents):
        for text, reason in (("a<|chunk_sep|>b", "contains '<.chunk_sep.>'"), ("\udce9", "not valid text")):
            with pytest.raises(ValueError, match=reason):
                prepare([text])


def test_the_settings_are_saved(tmp_path):
    processor = make_processor(chunks=2, min_pixels=1024, max_pixels=4096, query_length=5, boundary_marker="d")
    processor.save_pretrained(tmp_path)
    loaded = AutoProcessor.from_pretrained(tmp_path, backend="pil")  # torchvision resizes a little differently
    assert (type(loaded), loaded.encoding(), loaded.query_length) == (ChunkedImageProcessor, processor.encoding(), 5)
    torch.testing.assert_close(dict(loaded(PAGES)), dict(processor(PAGES)))
