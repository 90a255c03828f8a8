"""Each fault of the reference processor, put right; transformers' usual forms; and bad input."""

import copy
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image

from tests.plain_megrezo import WORDS
from tests.processors.test_megrezo_contract import AUDIO, IMAGE, PHOTO, SQUARE, user
from tests.sounds import tone, wav

PAD, same = WORDS.index("<|pad|>"), torch.testing.assert_close


def typed(*parts):
    return [{"role": "user", "content": [*parts]}]


def mixed():
    return [user(text="a", image=SQUARE), user(text="b c"), user(image=PHOTO, audio=tone(0.5)), user(audio=tone())]


def test_a_list_of_conversations_on_either_side(megrez, side):
    batch, rows = megrez(mixed(), padding_side=side), [megrez(messages) for messages in mixed()]
    for index, row in enumerate(rows):
        real = batch["attention_mask"][index]
        assert real[0 if side == "right" else -1]
        assert (batch["input_ids"][index, ~real] == PAD).all()
        for key in ("input_ids", "position_ids"):
            assert torch.equal(batch[key][index, real], row[key][0])
    for kind in ("image", "audio"):
        expected = [
            [index, *(bound[1:] + batch["attention_mask"][index].long().argmax()).tolist()]
            for index, row in enumerate(rows)
            if row[f"{kind}_encoding"]
            for bound in row[f"{kind}_encoding"][f"{kind}_bounds"]
        ]
        assert batch[f"{kind}_encoding"][f"{kind}_bounds"].tolist() == expected
    assert batch["audio_encoding"]["audio_span_tokens"] == [14, 27]
    same(megrez.data_collator(megrez(mixed(), apply_data_collator=False), PAD, padding_side=side), batch)


def test_typed_lists_and_transformers_usual_forms(megrez, tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    (tmp_path / "clip.wav").write_bytes(wav(tone()))
    photo, clip, words = tmp_path / "photo.png", str(tmp_path / "clip.wav"), {"type": "text", "text": "a"}
    expected = megrez(user(text="a", image=photo, audio=clip))
    messages = typed({"type": "image", "path": photo}, {"type": "audio", "audio": clip}, words)
    prompt = megrez.apply_chat_template(messages, add_generation_prompt=True)
    for batch in (
        megrez(messages),
        megrez(typed({"type": "image_url", "image_url": {"url": str(photo)}}, {"type": "audio", "url": clip}, words)),
        megrez(typed({"type": "image"}, {"type": "audio"}, words), images=[PHOTO], audio=[clip]),
        megrez.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=True),
        megrez(text=prompt, images=photo.read_bytes(), audio=BytesIO(wav(tone()))),
        megrez(text=[prompt], images=[[PHOTO]], audio=[[clip]], videos=None),
    ):
        same(batch, expected)
    same(megrez.apply_chat_template(messages, add_generation_prompt=True, tokenize=True), expected["input_ids"])
    assert megrez.apply_chat_template([messages] * 2, add_generation_prompt=True) == [prompt] * 2


def test_clips_with_their_rates_are_not_taken_for_lists(megrez):
    slow = tone(1, 8000), 8000
    for audio in ([slow, slow, slow], [[slow, slow], None, slow]):
        heard = megrez(text=[AUDIO * 2, "a", AUDIO], audio=audio)["audio_encoding"]
        assert (heard["audio_bounds"][:, 0].tolist(), heard["audio_span_tokens"]) == ([0, 0, 2], [27] * 3)
    assert megrez(user(audio=slow))["audio_encoding"]["audio_span_tokens"] == [27]


def test_real_tokens_of_id_0_are_seen_and_the_padding_value_fills_only_ids(megrez):
    batch = megrez.data_collator(megrez(text=["zero a zero", "zero"], apply_data_collator=False), padding_value=7)
    assert batch["input_ids"].tolist() == [[0, WORDS.index("a"), 0], [0, 7, 7]]
    assert batch["attention_mask"].tolist() == [[True] * 3, [True, False, False]]
    assert batch["position_ids"].tolist() == [[0, 1, 2], [0, 0, 0]]


def test_pieces_are_padded_to_the_batchs_largest(megrez):
    seen = megrez.data_collator(
        megrez([user(image=SQUARE), user(image=PHOTO)], apply_data_collator=False)
    ).image_encoding
    assert seen["pixel_values"].shape == (4, 3, 14, 14 * 1036)
    assert seen["patch_attention_mask"].sum((1, 2)).tolist() == [1024, 1036, 1014, 1014]


@pytest.mark.parametrize(("tag", "media", "end"), [(IMAGE, {"images": SQUARE}, 67), (AUDIO, {"audio": tone()}, 30)])
def test_truncation_cuts_text_but_never_media(megrez, tag, media, end):
    sample = megrez(text=f"a{tag}b c", **media, apply_data_collator=False)
    assert megrez(text=f"a{tag}b c", **media, max_length=end)["input_ids"].shape == (1, end)
    with pytest.warns(UserWarning, match=f"cut from {end + 2} tokens to {end}"):
        assert megrez.data_collator([sample], max_length=end)["input_ids"].shape == (1, end)
    for length in (end - 1, 1):
        with pytest.raises(ValueError, match=f"Sample 0 has {end + 2} tokens.* to {end} or more"):
            megrez(text=f"a{tag}b c", **media, max_length=length)
        with pytest.raises(ValueError, match="would cut an image or a clip"):
            megrez.data_collator([sample], max_length=length)


def test_a_call_has_no_hidden_limit(megrez):
    options = {"text": "a " * 5000 + IMAGE, "images": SQUARE}
    assert megrez(**options)["image_encoding"]["image_bounds"].tolist() == [[0, 5001, 5065]]
    with pytest.raises(ValueError, match="cutting it to 4096"):
        megrez.data_collator([megrez(**options, apply_data_collator=False)])


def test_max_slice_nums_changes_pixels_and_text(megrez):
    batch = megrez(text=IMAGE, images=PHOTO, max_slice_nums=1)
    assert (batch["input_ids"].shape, len(batch["image_encoding"]["pixel_values"])) == ((1, 66), 1)
    expanded = megrez.insert_image_feature_placeholders(IMAGE, megrez.process_image(PHOTO, max_slice_nums=1))
    assert expanded.count("<|unk|>") == 64


def test_keywords_are_routed(megrez):
    def length(**options):
        return megrez(text=IMAGE, images=PHOTO, return_tensors="pt", **options)["input_ids"].shape[1]

    assert length(padding=True) == length(truncation=True) == length(max_length=9, truncation=False) == 198
    assert (length(padding="max_length", max_length=222), length(pad_to_multiple_of=64)) == (222, 256)
    assert (length(use_image_id=True), length(images_kwargs={"max_slice_nums": 1})) == (201, 66)
    assert megrez(text=AUDIO, audio=tone(), sampling_rate=8000)["audio_encoding"]["audio_span_tokens"] == [52]


def test_arrays_are_taken_and_left_alone(megrez):
    messages = user(image=np.asarray(PHOTO), audio=(tone() * 32768).round().astype(np.int16))
    before = copy.deepcopy(messages)
    same(megrez(messages), megrez(user(image=PHOTO, audio=wav(tone()))))
    np.testing.assert_equal(messages, before)


def test_frames_are_counted_by_the_formula(megrez):
    samples = tone(16159 / 16000)  # the extractor's mask has 101 frames, which would make 51 steps
    assert megrez.process_audio(samples)["input_audio_lengths"].tolist() == [[50, 25]]


def test_a_long_clip_is_cut_to_30_seconds(megrez, tmp_path):
    (tmp_path / "long.wav").write_bytes(wav(tone(40)))
    with pytest.warns(UserWarning, match=r"long\.wav is longer than 30 seconds"):
        batch = megrez(text=AUDIO, audio=tmp_path / "long.wav")
    assert (batch["audio_encoding"]["audio_span_tokens"], batch["input_ids"].shape) == ([752], (1, 754))


def test_a_short_clip_is_refused_and_a_silent_one_is_not(megrez, tmp_path):
    (tmp_path / "short.wav").write_bytes(wav(tone(479 / 16000)))
    with pytest.raises(ValueError, match=r"Sample 1: .*short\.wav is too short: it has 479 samples"):
        megrez([user(text="a"), user(audio=tmp_path / "short.wav")])
    assert megrez.process_audio(np.zeros(16000))["input_audios"].isfinite().all()


def test_tags_are_literal_and_an_unknown_word_is_no_filler(megrez):
    batch = megrez(text=f"<|unk|> (xx) {IMAGE} ./", images=SQUARE)
    assert batch["image_encoding"]["image_bounds"].tolist() == [[0, 3, 67]]


def test_without_the_template_tags_and_text_are_joined_by_newlines(megrez):
    messages = [*user(text="a", image=SQUARE), {"role": "assistant", "content": "b"}, *user(audio=tone())]
    expected = megrez(text=f"{IMAGE}\na\nb\nAudio 1: {AUDIO}\n", images=SQUARE, audio=tone())
    same(megrez(messages, apply_chat_template=False), expected)


def test_exif_rotation(megrez):
    exif, file = Image.Exif(), BytesIO()
    exif[0x0112] = 6
    PHOTO.save(file, "JPEG", exif=exif)
    assert megrez.process_image([file.getvalue(), Image.open(file)])["image_sizes"].tolist() == [[480, 640]] * 2


@pytest.mark.parametrize(
    ("conversation", "options", "reason"),
    [
        (user(text=f"a {IMAGE}"), {}, "Sample 0: The prompt has 1 tags .*image.* and 0 images"),
        (user(text=AUDIO, audio=tone()), {}, "2 tags .*audio.* and 1 clips"),
        (None, {"text": IMAGE}, "Sample 0 has 1 image tokens and 0 images"),
        (None, {"text": ["a", "b"], "audio": tone()}, "Sample 1 has 0 audio tokens and 1 clips"),
        (typed({"type": "audio"}), {}, "1 audio tokens and 0 clips"),
        (user(text="<image>a</image>"), {}, "contains <image>, the model's own marker"),
        (user(text="</audio>", image=SQUARE), {}, "contains </audio>"),
        (None, {"text": "(<image>x/</image>)"}, "contains <image>"),
        (user(image=b"text"), {}, "Sample 0: Image 0 .* not an image"),
        (user(audio=[tone(), "absent.wav"]), {}, "Sample 0: Clip 1 .*absent.wav"),
        ("a", {}, "Pass a plain prompt as text="),
        ([], {}, "one or more messages"),
        ([user(text="a"), []], {}, "Conversation 1 must be"),
        ([{"content": "a"}], {}, "role and content"),
        (["a"], {}, "role and content"),
        ([{"role": "user", "content": 3}], {}, "content is a string"),
        (user(picture=SQUARE), {}, "content is a string"),
        (user(text=3), {}, "text must be a string"),
        (typed({"type": "video"}), {}, "got 'video'"),
        (None, {}, "either a conversation or text="),
        (user(text="a"), {"text": "a"}, "either a conversation or text="),
        (None, {"text": [3]}, "text must be a string"),
        (None, {"text": ""}, "one or more tokens"),
        (user(text="a"), {"return_tensors": "np"}, "must be 'pt'"),
        (user(text="a"), {"padding": "max_length"}, "needs max_length"),
        (user(image=SQUARE), {"max_slice_nums": 0}, "max_slice_nums must be"),
    ],
)
def test_bad_input(megrez, conversation, options, reason):
    with pytest.raises(ValueError, match=reason):
        megrez(conversation, **options)


def test_the_helpers_refuse_what_does_not_match(megrez):
    seen, batch = megrez.process_image(PHOTO), megrez(user(image=SQUARE))
    for call, reason in [
        (lambda: megrez.insert_image_feature_placeholders(IMAGE * 2, seen), "2 tags .* and 1 images"),
        (lambda: megrez.insert_audio_feature_placeholders("a", megrez.process_audio(tone())), "0 tags .* and 1 clips"),
        (lambda: megrez.compute_bounds_image(batch["input_ids"][0, :20]), "1 image start markers and 0 end"),
        (lambda: megrez.compute_bounds_image(batch["input_ids"][0].flip(0)), "do not pair up"),
        (lambda: megrez.compute_bounds_audio(batch["input_ids"]), r"shape \(length,\)"),
        (lambda: megrez.merge_encodings(batch, {"image_encoding": seen}), r"hold \[64\] image .*\[64, 64, 64\]"),
        (lambda: megrez.merge_encodings(batch, {}), r"need \[\]"),
        (lambda: megrez.data_collator([batch]), "apply_data_collator=False"),
        (lambda: megrez.data_collator(megrez(text=["a"], apply_data_collator=False), collate_labels=True), "labels"),
        (lambda: megrez.data_collator([]), "empty"),
        (lambda: megrez.process_image([]), "No image"),
        (lambda: megrez.process_audio([]), "No clip"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call()
