import json
import re
import shutil
import weakref

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor

import leanvlm
from leanvlm.cli.main import main
from leanvlm.conversions import shards
from tests.models.test_megrezo import BOTH, NONE, picture
from tests.plain_megrezo import WORDS, plain_embeddings, save_original, tokenizer
from tests.remote import run_without_leanvlm
from tests.sounds import babble, encode, wav
from tests.toys import LlavaToy, assert_close

REMOTE = """
sys.modules["av"] = sys.modules["torchvision"] = None
import torch
from transformers import AutoModelForCausalLM, AutoProcessor

processor = AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
messages = [{"role": "user", "content": {"image": "photo.png", "audio": "question.wav", "text": "a b"}}]
answer = model.chat(messages, min_new_tokens=4, max_new_tokens=4)
torch.save((model(data=processor(messages)).logits, answer), "results.pt")
model.save_pretrained("again")
processor.save_pretrained("again")
"""


@pytest.fixture
def media(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(160, 320).save("photo.png")
    (tmp_path / "question.wav").write_bytes(wav(babble(1.1), 22050))


def embeddings_of(folder):
    processor = AutoProcessor.from_pretrained(folder)
    return leanvlm.load(folder).compose_embeddings(processor(BOTH))[1][0], processor(BOTH, apply_data_collator=False)


def test_every_tensor_arrives_unchanged_and_nothing_of_the_sources_code(converted_megrez, megrez_weights):
    def contents(tensors):
        return sorted(tensor.numpy().tobytes() for tensor in tensors.values())

    assert contents(leanvlm.load(converted_megrez).state_dict()) == contents(megrez_weights)
    files = {file.name: file.read_bytes() for file in converted_megrez.iterdir()}
    assert not [name for name, content in files.items() if b"their_code." in content or b"/home/author" in content]
    assert sum(name.endswith(".safetensors") for name in files) == 3
    assert f"Its {len(megrez_weights)} tensors are renamed" in files["README.md"].decode()
    config = json.loads(files["config.json"])
    assert (config["leanvlm_format"], config["use_cache"], config["pruning"]["method"]) == (2, True, "auto")


def test_one_shard_is_in_memory_at_a_time(original_megrez, tmp_path, monkeypatch):
    read, earlier, alive = shards.read_shard, [], []

    def watched(*arguments):
        alive.append(sum(tensor() is not None for tensor in earlier))
        tensors = read(*arguments)
        earlier.extend(map(weakref.ref, tensors.values()))
        return tensors

    monkeypatch.setattr(shards, "read_shard", watched)
    leanvlm.convert(original_megrez, tmp_path / "out")
    assert alive == [0, 0, 0]


@pytest.mark.parametrize("is_stored", [False, True])
def test_the_last_vision_layer_can_be_dropped_and_computed_tables_are_left_out(megrez_weights, tmp_path, is_stored):
    weights = {name: value for name, value in megrez_weights.items() if is_stored or "encoder.layers.1." not in name}
    weights["llm.model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
    out = leanvlm.convert(save_original(tmp_path / "source", weights, drop_vision_last_layer=True), tmp_path / "out")
    embeddings, sample = embeddings_of(out)
    assert_close(embeddings, plain_embeddings(megrez_weights, sample, layers=1))
    card = (out / "README.md").read_text()
    assert ("rotary_emb.inv_freq" in card, "vision.vpm.encoder.layers.1.mlp" in card) == (True, is_stored)


def test_a_pickle_with_tied_embeddings(megrez_weights, tmp_path):
    source = save_original(tmp_path / "source", megrez_weights, tie_word_embeddings=True)
    for file in source.glob("*safetensors*"):
        file.unlink()
    table = megrez_weights["llm.model.embed_tokens.weight"]
    torch.save(megrez_weights | {"llm.lm_head.weight": table}, source / "pytorch_model.bin")
    assert torch.equal(leanvlm.load(leanvlm.convert(source, tmp_path / "out")).lm_head.weight, table)


def test_the_sources_slicing_and_named_markers_are_stored(original_megrez, tmp_path):
    source = shutil.copytree(original_megrez, tmp_path / "source")
    tokenizer([{"<audio>": "<hear>", "<image>": "<see>"}.get(word, word) for word in WORDS]).save_pretrained(source)
    (source / "preprocessor_config.json").write_text('{"im_start": "<see>", "use_image_id": true, "norm_std": [0.5]}')
    assert main(["convert", str(source), str(tmp_path / "out")]) == 2
    assert main(["convert", str(source), str(tmp_path / "out"), "--markers", '{"audio_start": "<hear>"}']) == 0
    processor = AutoProcessor.from_pretrained(tmp_path / "out")
    assert re.search("<image_id> 1 </image_id> <see>.*<hear>", processor.decode(processor(BOTH)["input_ids"][0]), re.S)


def cut(file):
    file.write_bytes(file.read_bytes()[:-50])


@pytest.mark.parametrize(
    ("changes", "spoil", "reason"),
    [
        ({"audio.audio.positional_embedding": None}, None, "1 missing .*embed_positions"),
        ({"audio.audio.blocks.0.attn.key.bias": torch.ones(16)}, None, r"1 unexpected \(audio.audio.blocks.0.attn.key"),
        ({"vision.vpm.head.probe": torch.ones(1), "other": torch.ones(1)}, None, r"2 unexpected \(other, vision"),
        ({"vision.resampler.proj": torch.ones(2, 2)}, None, r"1 of the wrong shape \(vision.resampler.proj"),
        ({}, lambda source: cut(source / "part-2.safetensors"), "part-2.safetensors .* is damaged"),
        ({}, lambda source: (source / "part-1.safetensors").unlink(), "part-1.safetensors"),
        ({}, lambda source: cut(source / "model.safetensors.index.json"), "index.json .* is damaged"),
        ({}, lambda source: cut(source / "tokenizer.json"), "tokenizer .* does not load"),
        ({}, lambda source: (source / "tokenizer.json").unlink(), "no tokenizer.json"),
    ],
)
def test_a_faulty_source_is_refused_and_nothing_is_written(megrez_weights, tmp_path, capfd, changes, spoil, reason):
    weights = {name: value for name, value in (megrez_weights | changes).items() if value is not None}
    source = save_original(tmp_path / "source", weights)
    if spoil:
        spoil(source)
    capfd.readouterr()
    assert main(["convert", str(source), str(tmp_path / "out")]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert re.search(reason, line)
    assert [*tmp_path.iterdir()] == [source]


def test_the_original_never_loads_with_random_weights(original_megrez, capfd):
    for load in (leanvlm.load, lambda source: AutoModelForCausalLM.from_pretrained(source, trust_remote_code=False)):
        with pytest.raises(ValueError, match=r"original layout\. Run: leanvlm convert"):
            load(original_megrez)
    assert main(["bench", "--model", str(original_megrez)]) == 2
    assert "leanvlm convert" in capfd.readouterr().err


@pytest.mark.slow
def test_it_loads_and_chats_without_leanvlm_and_still_does_after_saving(original_megrez, media, tmp_path):
    out = leanvlm.convert(original_megrez, "out", {"keep": 0.5, "audio_keep": 0.5})
    model, processor = leanvlm.load(out), AutoProcessor.from_pretrained(out)
    messages = [{"role": "user", "content": {"image": "photo.png", "audio": "question.wav", "text": "a b"}}]
    logits, answer = model(processor(messages)).logits, model.chat(messages, min_new_tokens=4, max_new_tokens=4)
    assert not torch.equal(logits, model(processor(messages), pruning=NONE).logits)
    for name in ("out", "again"):
        run_without_leanvlm(REMOTE, name, folder=tmp_path)
        remote_logits, remote_answer = torch.load("results.pt")
        assert_close(remote_logits, logits)
        assert remote_answer == answer
    examples = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
    assert len(examples) == 2
    run_without_leanvlm("".join(examples), folder=tmp_path)


@pytest.mark.parametrize(
    ("words", "content"),
    [
        (["a b"], {"text": "a b"}),
        ([], {}),
        (["photo.png"], {"image": "photo.png"}),
        (["photo.png", "c"], {"image": "photo.png", "text": "c"}),
    ],
)
def test_ask_with_audio(converted_megrez, media, capfd, words, content):
    encode("second.mp3", "mp3", babble(1, 3), 16000)
    flags = ["--model", str(converted_megrez), "--dtype", "float32", "--max-new-tokens", "4", "--audio-keep", "0.5"]
    capfd.readouterr()
    assert main(["ask", "--audio", "question.wav", *words, "--audio", "second.mp3", *flags, "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    messages = [{"role": "user", "content": {**content, "audio": ["question.wav", "second.mp3"]}}]
    expected = leanvlm.load(converted_megrez, result["pruning"]).chat(messages, max_new_tokens=4)
    assert (result["answer"], result["audio_tokens"]) == (expected.strip(), 20 + 25)
    assert result["audio_keep"] == pytest.approx(0.5, abs=0.03)


def test_ask_names_a_bad_clip_and_warns_of_a_long_one(converted_megrez, media, tmp_path, capfd):
    (tmp_path / "long.wav").write_bytes(wav(babble(31)))
    Image.new("L", (9, 9)).save("noise.wav", "PNG")
    for model, clip, status, said in [
        (converted_megrez, "long.wav", 0, "warning: The audio clip long.wav is longer than 30 seconds"),
        (converted_megrez, "noise.wav", 2, "noise.wav is not audio"),
        (LlavaToy().save(tmp_path / "deaf"), "question.wav", 2, "takes no audio"),
    ]:
        capfd.readouterr()
        assert main(["ask", "--audio", clip, "--model", str(model), "--max-new-tokens", "1"]) == status
        assert said in capfd.readouterr().err.splitlines()[0]
    assert main(["ask", "--audio", "question.wav", "phto.png", "--model", str(converted_megrez)]) == 2
    assert "no image file phto.png" in capfd.readouterr().err
