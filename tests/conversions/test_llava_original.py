"""LLaVA-1.5 in its authors' layout, at toy size, against a plain version of what their code does."""

import json
import shutil
import string

import pytest
import sentencepiece
import torch
import transformers
from PIL import Image
from torch import nn

import leanvlm
from leanvlm.cli.main import main
from leanvlm.conversions import llava_original
from leanvlm.processors.chat_inputs import chat_inputs
from tests.qwen_toys import page
from tests.toys import LlavaToy, assert_close

PIECES = 320
PROMPT = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, detailed, "
    "and polite answers to the user's questions. USER: <image>\nWhat is this? ASSISTANT:"
)


@pytest.fixture(scope="module")
def parts():
    torch.manual_seed(0)
    text = LlavaToy().text_config()
    text.vocab_size, words = PIECES, {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    clip = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=words, vision_config=LlavaToy().vision_options(4))
    )
    return (
        transformers.LlamaForCausalLM(text).eval(),
        clip.eval(),
        nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32)),
    )


@pytest.fixture(scope="module")
def published(parts, tmp_path_factory):
    (llama, clip, projector), root = parts, tmp_path_factory.mktemp("original")
    clip.save_pretrained(root / "clip")
    (folder := root / "llava").mkdir()
    weights = llama.state_dict() | {f"model.mm_projector.{name}": one for name, one in projector.state_dict().items()}
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    places = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(weights)}
    for shard in set(places.values()):
        torch.save({name: one for name, one in weights.items() if places[name] == shard}, folder / shard)
    sizes = {
        name: value for name, value in llama.config.to_dict().items() if name.endswith(("_size", "_heads", "_layers"))
    }
    config = sizes | {"model_type": "llava", "architectures": ["LlavaLlamaForCausalLM"], "torch_dtype": "float32"}
    config |= {"mm_vision_tower": str(root / "clip"), "mm_projector_type": "mlp2x_gelu", "mm_vision_select_layer": -2}
    config |= {"image_aspect_ratio": "pad", "max_length": 4096, "rope_scaling": None, "tie_word_embeddings": False}
    marks = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    words = marks | {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "legacy": False,
        "padding_side": "right",
    }
    for name, values in {
        "config": config,
        "tokenizer_config": words,
        "pytorch_model.bin.index": {"weight_map": places},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*PROMPT.replace("<image>", "").split("\n"), string.digits]),
            model_writer=file,
            model_type="bpe",
            vocab_size=PIECES,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    return folder


@pytest.fixture
def source(published, tmp_path):
    return shutil.copytree(published, tmp_path / "source")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def their_logits(parts, folder, image):
    """Pad to a square of the mean colour, tokenize around the image, and splice its patches in."""
    llama, clip, projector = parts
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size=24)
    square = Image.new("RGB", (image.width,) * 2, tuple(int(255 * one) for one in images.image_mean))
    square.paste(image, (0, (image.width - image.height) // 2))
    seen = clip.vision_model(images(square, return_tensors="pt")["pixel_values"], output_hidden_states=True)
    before, after = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(
        PROMPT.split("<image>")
    )
    first, last = (llama.model.embed_tokens(torch.tensor(ids)) for ids in ([1, *before], after))
    return llama(inputs_embeds=torch.cat([first, projector(seen.hidden_states[-2][0, 1:]), last])[None]).logits


def assert_answers_as_theirs(out, parts, published):
    processor = transformers.AutoProcessor.from_pretrained(out, backend="pil")  # torchvision may be a grey level off
    inputs = chat_inputs(processor, [([page(60, 41)], "What is this?")])
    logits = leanvlm.load(out)(**inputs, pruning={"method": "none"}).logits
    assert_close(logits[..., :PIECES], their_logits(parts, published, page(60, 41)))


def test_the_converted_model_computes_what_theirs_does(parts, published, tmp_path):
    assert main(["convert", str(published), str(tmp_path / "out"), "--retained-tokens", "128"]) == 0
    assert_answers_as_theirs(tmp_path / "out", parts, published)
    model = leanvlm.load(tmp_path / "out")
    assert (model.config.pruning["retained_tokens"], model.generation_config.eos_token_id) == (128, [2])
    assert not [path for path in (tmp_path / "out").iterdir() if str(published.parent).encode() in path.read_bytes()]
    chat = [
        {"role": role, "content": words}
        for role, words in [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c")]
    ]
    assert (
        leanvlm.load_processor(tmp_path / "out").apply_chat_template(chat, add_generation_prompt=True)
        == "S USER: a ASSISTANT: b</s>USER: c ASSISTANT:"
    )


def test_a_tower_that_was_trained_along_wins_over_the_named_one(parts, source, tmp_path):
    tower = {name: one + 1 for name, one in parts[1].vision_model.state_dict().items()}
    shard = next(source.glob("*.bin"))
    torch.save(
        torch.load(shard) | {f"model.vision_tower.vision_tower.vision_model.{name}": tower[name] for name in tower},
        shard,
    )
    torch.testing.assert_close(
        leanvlm.load(leanvlm.convert(source, tmp_path / "out")).model.vision_tower.state_dict(), tower
    )


def test_a_tower_that_has_moved(parts, published, source, tmp_path, capfd):
    edit_config(source, mm_vision_tower="./checkpoints/clip")
    assert main(["convert", str(source), str(tmp_path / "out")]) == 2
    assert "--vision" in capfd.readouterr().err
    assert main(["convert", str(source), str(tmp_path / "out"), "--vision", str(published.parent / "clip")]) == 0
    assert_answers_as_theirs(tmp_path / "out", parts, published)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"image_aspect_ratio": "anyres"}, "image_aspect_ratio='anyres'"),
        ({"mm_projector_type": "linear"}, "mm_projector_type='linear'"),
        ({"model_type": "llava_mpt"}, "model_type='llava_mpt'"),
        ({"num_hidden_layers": 9}, "9 missing"),
    ],
)
def test_other_layouts_are_refused(source, tmp_path, changes, reason):
    edit_config(source, **changes)
    with pytest.raises(ValueError, match=reason):
        leanvlm.convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_errors_name_the_remedy(published, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="Convert it first"):
        leanvlm.load(published)
    with pytest.raises(ValueError, match="only for LLaVA"):
        leanvlm.convert(LlavaToy().save(tmp_path / "stock"), tmp_path / "out", vision=published.parent / "clip")
    monkeypatch.setattr(llava_original, "is_sentencepiece_available", lambda: False)
    with pytest.raises(ValueError, match=r"pip install sentencepiece protobuf$"):
        leanvlm.convert(published, tmp_path / "out")
