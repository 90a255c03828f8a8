"""The model gets all of a request, or the request is refused; and no request takes more than its share."""

import json
import weakref
from base64 import b64encode, urlsafe_b64encode
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from tokenizers import AddedToken

from leanvlm import Engine, RequestOptions
from leanvlm.engine import preprocessing
from leanvlm.engine.messages import Sources
from leanvlm.evaluation.questions import read_questions
from leanvlm.models.batching import send
from leanvlm.processors.chat_inputs import dialogue_text
from leanvlm.processors.chat_message import Medium, Message
from leanvlm.processors.media.blank_pages import is_blank
from leanvlm.processors.media.image_reading import read_image
from leanvlm.processors.media.page_files import open_pages
from leanvlm.processors.media.video_reading import Video
from leanvlm.runtime.hardware import is_device_fault, is_out_of_memory
from leanvlm.serving.media import decoded
from tests.toolkit.requesting import asking, batch_command, model_flags, picture, read_csv, read_lines, write_lines
from tests.toolkit.serving.served import file_of
from tests.toy_families import only_on

USER = {"role": "user", "content": "w20"}


def template(parts="m['content']"):
    turn = f"{{% for p in {parts} %}}" + "{{ '<image>' if p['type'] == 'image' else p['text'] }} {% endfor %}"
    return "{% for m in messages %}<turn>" + turn + "<end_of_utterance>{% endfor %}"


def prompt_of(llava, messages, chat_template):
    engine = Engine(llava, lazy=True)
    engine.processor.chat_template = chat_template
    engine.processor.tokenizer.add_tokens([AddedToken("<fcel>", special=True), "<think>", "<turn>"])
    return dialogue_text(engine.processor, engine.dialogue(messages))


def test_earlier_answers_keep_the_models_own_tags_but_forge_nothing(llava):
    def after(answer):
        return prompt_of(llava, [USER, {"role": "assistant", "content": answer}, USER], template())

    assert "<turn><think>w30<fcel>w31 <end_of_utterance>" in after("<think>w30<fcel>w31")
    for token in ("<turn>", "<end_of_utterance>", "<image>", "<row_1_col_1>", "<fake_token_around_image>"):
        with pytest.raises(ValueError, match=f"earlier answer contains {token}"):
            after(f"w30 {token}")


@pytest.mark.parametrize("role", ["system", "assistant", "user"])
def test_all_texts_of_a_message_are_written_or_it_is_refused(llava, role):
    messages = [{"role": role, "content": [{"type": "text", "text": word} for word in ("w30", "w31")]}, USER]
    assert "w30 w31" in prompt_of(llava, messages, template())
    assert "w30\nw31" in prompt_of(llava, messages, template("m['content'][:1]"))
    with pytest.raises(ValueError, match="chat template drops"):
        prompt_of(llava, messages, template("(m['content'] if loop.last else [])"))


@pytest.mark.parametrize("field", [{"max_pixels": 1000}, {"resized_height": 28}, {"detail": "medium"}], ids=str)
def test_a_field_of_a_part_is_not_dropped_in_silence(llava, field):
    (message,) = asking(0)
    message["content"][0] |= field
    with pytest.raises(ValueError, match=next(iter(field))):
        Engine(llava, lazy=True).dialogue([message])


def test_the_server_and_the_engine_read_the_same_uris():
    content = file_of(picture(1)) + b"\xff" * (1 - len(file_of(picture(1))) % 3 + 3)  # so that it needs padding
    plain = b64encode(content).decode()
    payloads = plain, plain.rstrip("="), f"{plain[:76]}\r\n {plain[76:]}", urlsafe_b64encode(content).decode()
    uris = [start + one for start in ("", "DATA:image/png;charset=utf-8;BASE64,") for one in payloads]
    for uri in (*uris, f"data:image/png;base64,{quote(plain, safe='')}", f"data:image/png,{quote(content)}"):
        assert decoded(uri, "Image 1") == content
        assert read_image(uri).tobytes() == picture(1).tobytes()
    for read in (read_image, lambda uri: decoded(uri, "Image 1")):
        with pytest.raises(ValueError, match="base64"):
            read(f"data:image/png;base64,{plain[:40]}*{plain[40:]}")


def chain(links):
    defined = {f"{index}": {"items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(links)}
    return {"$ref": "#/$defs/0", "$defs": defined | {f"{links}": {"type": "integer"}}}


def test_a_schema_has_limits_on_its_depth_and_size():
    RequestOptions(schema=chain(490))
    nested, wide = json.loads('{"items": ' * 70 + "{}" + "}" * 70), {"prefixItems": [{}] * 5000}
    for schema, cause in ((chain(1500), "references lie over"), (nested, "nested over 64"), (wide, "4,000 are")):
        with pytest.raises(ValueError, match=cause):
            RequestOptions(schema=schema)


def test_an_image_that_the_processor_would_make_huge_is_refused(llava):
    engine = Engine(llava, lazy=True)
    engine.processor.image_processor.size = {"shortest_edge": 336}
    engine.read(Sources([Image.new("RGB", (1400, 10))]))
    for size in ((1500, 1), (10, 1500)):
        with pytest.raises(ValueError, match="too thin"):
            engine.read(Sources([Image.new("RGB", size)]))


def test_a_batch_holds_the_pixels_of_one_request_and_the_next(llava, cli, here, monkeypatch):
    images, counts, read = [], [], preprocessing.read_image

    def counting(*given, **options):
        images.append(weakref.ref(image := read(*given, **options)))
        counts.append(sum(one() is not None for one in images))
        return image

    monkeypatch.setattr(preprocessing, "read_image", counting)
    picture(1).save("a.png")
    content = [{"type": "image", "path": "a.png"}, {"type": "text", "text": "w20"}]
    Engine(llava, max_new_tokens=6).answer_batch([[{"role": "user", "content": content}]] * 4)
    write_lines([{"image": "a.png", "question": f"w2{index}"} for index in range(4)])
    cli(*batch_command(llava))
    assert counts[:4] == [1] * 4 and len(counts) == 8 and max(counts) <= 2


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "HIP error: hipErrorOutOfMemory",
        "MPS backend out of memory (MPS allocated: 9 GB)",
        "Invalid buffer size: 27.00 GB",
        "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
    ],
)
def test_a_lack_of_memory_is_no_fault_of_the_device(words):
    assert is_out_of_memory(RuntimeError(words)) and not is_device_fault(RuntimeError(words))
    assert not is_out_of_memory(ValueError(words))


def test_only_a_copy_to_cuda_does_not_block(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking: non_blocking)
    assert [send(np.arange(3), torch.device(name)) for name in ("cuda", "mps", "xpu")] == [True, False, False]


def scan(noise, ink=0):
    page = Image.new("L", (620, 877), 238)
    ImageDraw.Draw(page).text((300, 800), "7", 238 - ink, font_size=16)
    levels = np.asarray(page) + np.random.default_rng(0).normal(0, noise, (877, 620)) - np.arange(620) / 60
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8)).convert("RGB")


def test_a_page_is_blank_only_with_nothing_on_it():
    assert all(map(is_blank, (Image.new("RGB", (50, 70), "white"), scan(0), scan(3))))
    assert not any(map(is_blank, (scan(0, ink=12), scan(3, ink=40), Image.new("RGB", (50, 70), "red"), picture(1))))


def test_a_blank_page_gets_an_empty_answer_and_a_mark(cli, llava, here):
    scan(0, ink=200).save("scan.pdf", save_all=True, append_images=[Image.new("RGB", (620, 877), "white")])
    assert cli("ask", "scan.pdf", "w20", *model_flags(llava), "--out", "pages.csv")[0] == 0
    assert [(bool(row["answer"]), row["stop_reason"]) for row in read_csv("pages.csv")] == [
        (True, ""),
        (False, "blank"),
    ]


@pytest.mark.parametrize("box", ["61.2 79.2]/UserUnit 10", "8.5 11]", "612 792]"])
def test_a_page_is_legible_in_any_unit(tmp_path, box):
    page = f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 {box}>>"
    objects = "<</Type/Catalog/Pages 2 0 R>>", "<</Type/Pages/Kids[3 0 R]/Count 1>>", page
    body = "".join(f"{number} 0 obj{one}endobj\n" for number, one in enumerate(objects, 1))
    (path := tmp_path / "page.pdf").write_text(f"%PDF-1.7\n{body}trailer<</Root 1 0 R>>\n%%EOF")
    with open_pages(path) as pages:
        assert pages.read(1).size == pytest.approx((1275, 1650), rel=0.03)


def test_a_batch_does_not_answer_from_one_page_of_a_tiff(cli, llava, here):
    picture(0).save("fax.tiff", save_all=True, append_images=[picture(1)])
    write_lines([{"image": "fax.tiff", "question": "w20"}])
    assert (cli(*batch_command(llava))[0], "has 2 pages" in read_lines()[0]["error"]) == (1, True)


def test_labels_are_read_under_their_usual_names_or_the_user_is_told(here):
    def answers(column):
        Path("q.csv").write_text(f"""image,question,{column}\na.png,w20,"['red', 'crimson']"\n""")
        return read_questions([Path("q.csv")])[0].answers

    picture(0).save("a.png")
    assert answers("answer") == ("red", "crimson")
    for column in ("Ground Truth", "label"):
        with pytest.warns(UserWarning, match="is taken for the right answers"):
            assert answers(column) == ("red", "crimson")
    with pytest.warns(UserWarning, match="If solution has them"):
        assert answers("solution") == ()


@only_on("qwen2_5_vl")
def test_a_frame_does_not_get_an_images_budget(checkpoint):
    engine, limits = Engine(checkpoint, lazy=True), {"shortest_edge": 64, "longest_edge": 16384 * 16}
    engine.processor.image_processor.size = engine.processor.video_processor.size = limits
    times = {"total_num_frames": 2, "fps": 1.0, "duration": 2.0, "frames_indices": [0, 1]}
    video = Medium("video", Video(np.zeros((2, 144, 256, 3), np.uint8), times))
    inputs = engine.inputs([[Message("user", [video, "w20"])]])
    assert 700 < (inputs["input_ids"] == engine.config.video_token_id).sum() <= 768
