import json
import re

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing

import leanvlm
from leanvlm.cli.main import main
from leanvlm.conversions import assembly
from tests.remote import run_without_leanvlm
from tests.toys import VOCABULARY, Toy, assert_close, text, tokenizer

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CHAT = [{"role": "user", "content": [{"type": "image", "path": "photo.png"}, {"type": "text", "text": "w20 w21"}]}]

WITHOUT_TORCHVISION = """
sys.modules["torchvision"] = None
import json, torch
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=True)
model = AutoModelForImageTextToText.from_pretrained(sys.argv[1], trust_remote_code=True)
inputs = processor.apply_chat_template(json.loads(sys.argv[2]), tokenize=True, return_dict=True)
torch.save((dict(inputs), model(**inputs).logits, model.generate(**inputs, max_new_tokens=3)), "results.pt")
model.save_pretrained("again")
processor.save_pretrained("again")
"""


def save_tower(folder, whole=True):
    vision = transformers.Siglip2VisionConfig(**SIZES, patch_size=4, num_patches=36)
    config = transformers.Siglip2Config(vision_config=vision, text_config={**SIZES, "vocab_size": 9})
    model = transformers.Siglip2Model(config) if whole else transformers.Siglip2VisionModel(vision)
    model.save_pretrained(folder)
    return model.vision_model if whole else model


def save_llama(folder, dtype=torch.float32, **changes):
    config = Toy().text_config()
    config.update(changes)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    Image.effect_noise((50, 30), 60).save("photo.png")
    return save_tower(tmp_path / "tower"), save_llama(tmp_path / "llama")


@pytest.mark.parametrize(("whole", "tied"), [(True, True), (False, False)])
def test_the_parts_keep_their_weights_and_the_embeddings_grow(tmp_path, whole, tied):
    tower = save_tower(tmp_path / "tower", whole).state_dict()
    llama = save_llama(tmp_path / "llama", torch.bfloat16, tie_word_embeddings=tied)
    out = leanvlm.assemble(tmp_path / "tower", tmp_path / "llama", tmp_path / "out")
    stored, model = load_file(out / "model.safetensors"), leanvlm.load(out)
    expected = {f"model.vision_tower.{name}": value for name, value in tower.items() if not name.startswith("head.")}
    expected |= llama.model.state_dict(prefix="model.language_model.")
    expected |= {} if tied else {"lm_head.weight": llama.lm_head.weight}
    projector = {name.split("projector.")[1]: stored.pop(name).shape for name in [*stored] if "projector" in name}
    assert projector == {
        "linear_1.weight": (32, 16),
        "linear_1.bias": (32,),
        "linear_2.weight": (32, 32),
        "linear_2.bias": (32,),
    }
    torch.testing.assert_close({name: value[:VOCABULARY] for name, value in stored.items()}, expected, atol=0, rtol=0)
    table = model.get_input_embeddings().weight
    assert (model.dtype, model.lm_head.weight is table) == (torch.bfloat16, tied)
    assert len(table.unique(dim=0)) == len(model.lm_head.weight) == VOCABULARY + 3
    processor = transformers.AutoProcessor.from_pretrained(out)
    assert processor.image_token_id == model.config.image_token_id == VOCABULARY + 2
    assert processor.tokenizer.decode(model.generation_config.eos_token_id) == "<|im_end|>"


def test_text_alone_gives_the_language_models_logits(parts):
    model, ids = leanvlm.load(leanvlm.assemble("tower", "llama", "out")), text(9).ids[None]
    assert_close(model(ids).logits[..., :VOCABULARY], parts[1](ids).logits)


def test_spare_rows_are_used_and_a_llama_keeps_its_bos(parts, tmp_path):
    save_llama(tmp_path / "llama", vocab_size=128)
    words = tokenizer()
    words.bos_token, words.pad_token = "</s>", None
    words.backend_tokenizer.post_processor = TemplateProcessing("</s> $A", special_tokens=[("</s>", 2)])
    words.save_pretrained("llama")
    transformers.Siglip2ImageProcessorPil(patch_size=4, max_num_patches=20).save_pretrained("tower")
    out = leanvlm.assemble("tower", "llama", "out")
    processor = transformers.AutoProcessor.from_pretrained(out)
    inputs = processor.apply_chat_template(CHAT, tokenize=True, return_dict=True)
    assert inputs["input_ids"][0, :2].tolist() == processor.tokenizer.apply_chat_template(CHAT)["input_ids"][:2]
    assert inputs["input_ids"][0, :2].tolist() == [2, VOCABULARY]
    assert (inputs["pixel_values"].shape[1], leanvlm.load(out).config.text_config.vocab_size) == (20, 128)
    assert processor.pad_token_id is not None


def test_assembling_is_repeatable_and_leaves_the_random_state(parts):
    state = torch.get_rng_state()
    one = leanvlm.assemble("tower", "llama", "one")
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    two = leanvlm.assemble("tower", "llama", "two")
    assert (one / "model.safetensors").read_bytes() == (two / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_it_loads_without_leanvlm_and_torchvision_and_still_does_after_saving(parts, tmp_path):
    out = leanvlm.assemble("tower", "llama", "out", {"keep": 0.5})
    model = transformers.AutoModelForImageTextToText.from_pretrained(out)
    inputs = transformers.AutoProcessor.from_pretrained(out).apply_chat_template(CHAT, tokenize=True, return_dict=True)
    expected = dict(inputs), model(**inputs).logits, model.generate(**inputs, max_new_tokens=3)
    assert not expected[1].any(-1).all()
    for name in ("out", "again"):
        run_without_leanvlm(WITHOUT_TORCHVISION, name, json.dumps(CHAT), folder=tmp_path)
        assert_close(torch.load("results.pt"), expected)
    assert type(transformers.AutoProcessor.from_pretrained("again")) is leanvlm.SmallVLMProcessor


def test_the_command_and_the_card_say_that_it_needs_training(parts, tmp_path, capfd):
    for name, licence in (("tower", "apache-2.0"), ("llama", "llama3")):
        (tmp_path / name / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
        (tmp_path / name / "LICENSE").write_text(licence)
    flags = ["--family", "smallvlm", "--vision", str(tmp_path / "tower"), "--text", str(tmp_path / "llama")]
    capfd.readouterr()
    assert main(["convert", *flags, "out"]) == 0
    said = capfd.readouterr()
    assert (said.out, "needs training" in said.err) == (f"{tmp_path / 'out'}\n", True)
    assert leanvlm.load("out").config.pruning["method"] == "auto"
    assert main(["convert", "out", "--keep", "0.5", "copy"]) == 0
    for folder in (tmp_path / "out", tmp_path / "copy"):
        card = ModelCard.load(folder / "README.md")
        assert (card.data.license, "projector is new and needs training" in card.text) == (None, True)
        assert [(folder / f"{part}-LICENSE").read_text() for part in ("vision", "text")] == ["apache-2.0", "llama3"]
        assert not [file for file in folder.iterdir() if str(tmp_path).encode() in file.read_bytes()]
    assert main(["ask", "photo.png", "w20", "--model", "copy", "--max-new-tokens", "2"]) == 0


def without_a_tensor(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: weights[name] for name in weights if "1.mlp" not in name}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "flags", "reason"),
    [
        (None, "--vision tower --text llama out", "either SOURCE OUT, or --family"),
        (None, "--family smallvlm --vision tower out", "either SOURCE OUT"),
        (None, "--family smallvlm --vision tower --text llama llama out", "either SOURCE OUT"),
        (None, "out", "either SOURCE OUT"),
        (None, "--family smallvlm --vision llama --text llama out", "must be SigLIP2 NaFlex"),
        (None, "--family smallvlm --vision tower --text tower out", "must be a Llama"),
        (None, "--family smallvlm --vision ./absent --text llama out", "no folder"),
        (None, "--family smallvlm --vision tower --text llama tower", "exists already"),
        (None, "--family smallvlm --vision tower --text llama --force llama", "would replace the source"),
        (
            None,
            "--family smallvlm --vision tower --text llama --method downscale out",
            "cannot follow the tower setting tiles",
        ),
        (lambda root: without_a_tensor(root / "tower"), None, "tensors of tower .* 4 missing"),
        (lambda root: without_a_tensor(root / "llama"), None, "tensors of llama .* 3 missing"),
        (lambda root: [file.unlink() for file in root.glob("llama/tokenizer*")], None, "tokenizer.* beside"),
        (lambda root: transformers.Siglip2ImageProcessorPil().save_pretrained(root / "tower"), None, "16 pixels"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(parts, tmp_path, capfd, spoil, flags, reason):
    if spoil:
        spoil(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    capfd.readouterr()
    assert main(["convert", *(flags or "--family smallvlm --vision tower --text llama out").split()]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert re.search(reason, line)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_failure_while_writing_leaves_nothing(parts, tmp_path, monkeypatch):
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(assembly, "assembled_card", None)
    with pytest.raises(TypeError):
        leanvlm.assemble("tower", "llama", "out")
    assert sorted(tmp_path.rglob("*")) == before
