"""The real openai/whisper-tiny encoder in Megrez-O's place, on speech by espeak-ng."""

import shutil
import subprocess

import pytest
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

import leanvlm
from tests.plain_megrezo import save_original

WHISPER = "openai/whisper-tiny"
SENTENCE = "What color is the roof of the house?"
ORIGINAL_NAMES = {  # transformers' and OpenAI's, which Megrez-O keeps
    "layers.": "blocks.",
    "self_attn.q_proj": "attn.query",
    "self_attn.k_proj": "attn.key",
    "self_attn.v_proj": "attn.value",
    "self_attn.out_proj": "attn.out",
    "self_attn_layer_norm": "attn_ln",
    "final_layer_norm": "mlp_ln",
    "layer_norm": "ln_post",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding",
}


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    if shutil.which("espeak-ng") is None:
        pytest.skip("needs the program espeak-ng")
    path = tmp_path_factory.mktemp("speech") / "question.wav"
    subprocess.run(["espeak-ng", "-s", "140", "-w", path, SENTENCE], check=True)  # at 22050 Hz
    return path


@pytest.fixture(scope="module")
def whisper():
    return WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)


def test_whisper_understands_what_we_read(whisper, speech):
    processor = AutoProcessor.from_pretrained(WHISPER)
    mels = processor(leanvlm.read_audio(speech), sampling_rate=16000, return_tensors="pt")["input_features"]
    assert "what color is the roof" in processor.decode(whisper.generate(mels, language="en")[0]).lower()


def test_converted_audio_blocks_give_the_stock_encoders_output(whisper, speech, megrez_weights, tmp_path):
    stock = whisper.get_encoder()
    weights = {name: value for name, value in megrez_weights.items() if not name.startswith("audio.audio.")}
    for name, value in stock.state_dict().items():
        for ours, theirs in ORIGINAL_NAMES.items():
            name = name.replace(ours, theirs)
        weights[f"audio.audio.{name}"] = value
    shapes = {"proj.weight": (256, 384), "proj.bias": (256,), "audio_bos_eos_token.weight": (2, 256)}
    weights |= {f"audio.audio.{name}": torch.ones(shape) for name, shape in shapes.items()}
    sizes = {"n_mels": 80, "n_ctx": 1500, "n_state": 384, "n_head": 6, "n_layer": 4}
    out = leanvlm.convert(save_original(tmp_path / "source", weights, audio_config=sizes), tmp_path / "out")
    tower, heard = leanvlm.load(out).model.audio_tower, AutoProcessor.from_pretrained(out).process_audio(speech)
    mels, steps = heard["input_audios"], int(heard["input_audio_lengths"][0, 0])
    close = {"atol": 2e-3, "rtol": 1e-3}
    torch.testing.assert_close(tower.layer_norm(tower.run_layers(mels)[0]), stock(mels).last_hidden_state, **close)

    stock.config.max_source_positions = steps  # the stock encoder, cut to the clip's own length
    stock.embed_positions = torch.nn.Embedding.from_pretrained(stock.embed_positions.weight[:steps])
    ours, theirs = tower.run_layers(mels[..., : 2 * steps])[0], stock(mels[..., : 2 * steps]).last_hidden_state
    assert 50 < steps < 250
    torch.testing.assert_close(tower.layer_norm(ours), theirs, **close)
