"""Megrez-O written the slow, obvious way, on a dict of tensors in the original layout: one row, no cache, no padding.

It shares no code with the package. Only the Llama is transformers' own.
"""

import json
import math

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from torch.nn import functional

MARKERS = ["<image>", "</image>", "<slice>", "</slice>", "<audio>", "</audio>", "<image_id>", "</image_id>"]
SPECIAL = ["<|unk|>", "<|eos|>", "<|role_start|>", "<|role_end|>", "<|turn_end|>", *MARKERS]
WORDS = ["zero", *SPECIAL, "<|pad|>", "\n", "user", "assistant", "Audio", "1:", "2:", "0", "1", *"abcdefgh"]
LLAMA = {
    "vocab_size": len(WORDS),
    "hidden_size": 256,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 5000000.0,
    "rope_scaling": None,
    "max_position_embeddings": 4096,
    "initializer_range": 0.08,
    "bos_token_id": None,
    "eos_token_id": WORDS.index("<|turn_end|>"),
}
VISION = {
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 980,
    "patch_size": 14,
}
AUDIO = {"n_mels": 128, "n_ctx": 1500, "n_state": 16, "n_head": 2, "n_layer": 2, "output_dim": 256}
OLD_FIELDS = {
    "_name_or_path": "/home/author/tower",
    "top_k": 50,
    "pruned_heads": {},
    "model_type": "siglip_vision_model",
}


def tokenizer(words=WORDS):
    """Id 0 is a real word."""
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<|unk|>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n|\S+"), "removed", invert=True)
    named = {"unk_token": "<|unk|>", "pad_token": "<|pad|>", "eos_token": "<|turn_end|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named, extra_special_tokens=words[2:14])


def original_weights(queries=8):
    """Seeded, with no tensor at a default value."""
    width, tower, state = LLAMA["hidden_size"], VISION["hidden_size"], AUDIO["n_state"]
    shapes = {
        "vision.vpm.embeddings.position_embedding.weight": (4900, tower),
        "vision.resampler.query": (queries, width),
        "vision.resampler.kv_proj.weight": (width, tower),
        "vision.resampler.attn.in_proj_weight": (3 * width, width),
        "vision.resampler.attn.in_proj_bias": (3 * width,),
        "vision.resampler.proj": (width, width),
        "audio.audio.positional_embedding": (1500, state),
        "audio.audio.audio_bos_eos_token.weight": (2, width),
    }
    with_bias = {
        "vision.vpm.embeddings.patch_embedding": (tower, 3, 14, 14),
        "vision.vpm.post_layernorm": (tower,),
        "vision.resampler.attn.out_proj": (width, width),
        **{f"vision.resampler.ln_{name}": (width,) for name in ("q", "kv", "post")},
        "audio.audio.conv1": (state, 128, 3),
        "audio.audio.conv2": (state, state, 3),
        "audio.audio.ln_post": (state,),
        "audio.audio.proj": (width, state),
    }
    for index in range(2):
        layer, block = f"vision.vpm.encoder.layers.{index}", f"audio.audio.blocks.{index}"
        with_bias |= {f"{layer}.self_attn.{name}_proj": (tower, tower) for name in ("q", "k", "v", "out")}
        with_bias |= {f"{layer}.layer_norm{number}": (tower,) for number in (1, 2)}
        with_bias |= {f"{layer}.mlp.fc1": (20, tower), f"{layer}.mlp.fc2": (tower, 20)}
        with_bias |= {f"{block}.attn.{name}": (state, state) for name in ("query", "value", "out")}
        with_bias |= {f"{block}.{name}_ln": (state,) for name in ("attn", "mlp")}
        with_bias |= {f"{block}.mlp.0": (4 * state, state), f"{block}.mlp.2": (state, 4 * state)}
        shapes[f"{block}.attn.key.weight"] = (state, state)
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        weights = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).state_dict(prefix="llm.")
        for name, shape in shapes.items():
            is_scale = len(shape) == 1 and name.endswith("weight")
            weights[name] = is_scale + torch.randn(shape) * (0.2 if len(shape) == 1 else math.prod(shape[1:]) ** -0.5)
    return weights


def save_original(folder, weights, shards=3, **changes):
    """With code that must never run."""
    folder.mkdir(exist_ok=True)
    config = {
        **LLAMA,
        "model_type": "megrezo",
        "architectures": ["MegrezO"],
        "auto_map": {"AutoConfig": "their_code.Config", "AutoModelForCausalLM": "their_code.MegrezO"},
        "torch_dtype": "float32",
        "use_cache": False,
        "query_num": len(weights["vision.resampler.query"]),
        "vision_batch_size": 2,
        "drop_vision_last_layer": False,
        "vision_config": VISION | OLD_FIELDS,
        "audio_config": AUDIO | {"avg_pool": True, "add_audio_bos_eos_token": True},
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "their_code.py").write_text("raise SystemExit('the code of the source ran')")
    places = {name: f"part-{index % shards}.safetensors" for index, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    tokenizer().save_pretrained(folder)
    remote = {"tokenizer_class": "Wrapper", "auto_map": {"AutoTokenizer": ["their_code.Wrapper", "their_code.Wrapper"]}}
    stored = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(stored | remote))
    return folder


def dense(weights, name, values):
    return values @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def norm(weights, name, values, eps):
    return functional.layer_norm(values, values.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], eps)


def attention(queries, keys, values, heads):
    parts = zip(*(tensor.chunk(heads, 1) for tensor in (queries, keys, values)), strict=True)
    return torch.cat([(query @ key.T / math.sqrt(key.shape[1])).softmax(1) @ value for query, key, value in parts], 1)


def see(weights, strip, rows, columns, layers=2):
    cells = [(row, column) for row in range(rows) for column in range(columns)]
    patches = torch.stack([strip[:, :, 14 * index : 14 * index + 14].flatten() for index in range(len(cells))])
    name = "vision.vpm.embeddings"
    states = (patches - 127.5) / 127.5 @ weights[f"{name}.patch_embedding.weight"].flatten(1).T
    places = [70 * (70 * row // rows) + 70 * column // columns for row, column in cells]
    states = states + weights[f"{name}.patch_embedding.bias"] + weights[f"{name}.position_embedding.weight"][places]
    for name in (f"vision.vpm.encoder.layers.{index}" for index in range(layers)):
        normed = norm(weights, f"{name}.layer_norm1", states, 1e-6)
        mixed = attention(*(dense(weights, f"{name}.self_attn.{part}_proj", normed) for part in "qkv"), 2)
        states = states + dense(weights, f"{name}.self_attn.out_proj", mixed)
        inner = dense(weights, f"{name}.mlp.fc1", norm(weights, f"{name}.layer_norm2", states, 1e-6))
        states = states + dense(weights, f"{name}.mlp.fc2", functional.gelu(inner, approximate="tanh"))
    states, name, width = norm(weights, "vision.vpm.post_layernorm", states, 1e-6), "vision.resampler", 256
    values = norm(weights, f"{name}.ln_kv", dense(weights, f"{name}.kv_proj", states), 1e-6)
    speeds = torch.tensor([10000 ** (-4 * k / width) for k in range(width // 4)])
    code = [torch.cat([wave(at * speeds) for at in (j, i) for wave in (torch.sin, torch.cos)]) for i, j in cells]
    mixed, _ = functional.multi_head_attention_forward(
        norm(weights, f"{name}.ln_q", weights[f"{name}.query"], 1e-6),
        values + torch.stack(code),
        values,
        width,
        width // 128,
        *(weights[f"{name}.attn.in_proj_{part}"] for part in ("weight", "bias")),
        *(None, None, False, 0.0),
        *(weights[f"{name}.attn.out_proj.{part}"] for part in ("weight", "bias")),
    )
    return norm(weights, f"{name}.ln_post", mixed, 1e-6) @ weights[f"{name}.proj"]


def hear(weights, mels, steps):
    states = mels[:, : 2 * steps]
    for name, stride in (("audio.audio.conv1", 1), ("audio.audio.conv2", 2)):
        states = functional.gelu(
            functional.conv1d(states, weights[f"{name}.weight"], weights[f"{name}.bias"], stride, 1)
        )
    states = states.T + weights["audio.audio.positional_embedding"][:steps]
    for name in (f"audio.audio.blocks.{index}" for index in range(2)):
        normed = norm(weights, f"{name}.attn_ln", states, 1e-5)
        mixed = attention(*(dense(weights, f"{name}.attn.{part}", normed) for part in ("query", "key", "value")), 2)
        states = states + dense(weights, f"{name}.attn.out", mixed)
        inner = dense(weights, f"{name}.mlp.0", norm(weights, f"{name}.mlp_ln", states, 1e-5))
        states = states + dense(weights, f"{name}.mlp.2", functional.gelu(inner))
    pairs = torch.stack([(states[2 * index] + states[2 * index + 1]) / 2 for index in range(steps // 2)])
    first, last = weights["audio.audio.audio_bos_eos_token.weight"]
    tokens = dense(weights, "audio.audio.proj", norm(weights, "audio.audio.ln_post", pairs, 1e-5))
    return torch.stack([first, *tokens, last])


def plain_embeddings(weights, sample, layers=2):
    """For an uncollated sample."""
    embeddings = weights["llm.model.embed_tokens.weight"][sample["input_ids"].long()]
    if seen := sample["image_encoding"]:
        for strip, size, (start, end) in zip(
            *map(seen.get, ("pixel_values", "tgt_sizes", "image_bounds")), strict=True
        ):
            embeddings[start:end] = see(weights, strip, *size.tolist(), layers)
    if heard := sample["audio_encoding"]:
        clips = zip(*map(heard.get, ("input_audios", "input_audio_lengths", "audio_bounds")), strict=True)
        for mels, (steps, _), (start, end) in clips:
            embeddings[start + 1 : end] = hear(weights, mels, int(steps))
    return embeddings


def plain_llama(weights):
    llama = transformers.LlamaForCausalLM._from_config(transformers.LlamaConfig(**LLAMA), attn_implementation="eager")
    llama.load_state_dict({name[4:]: weight for name, weight in weights.items() if name.startswith("llm.")})
    return llama.eval()
