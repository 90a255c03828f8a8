"""Prompt arrays the slow way, and toy text models. Nothing here comes from the package."""

from contextlib import contextmanager
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

PAD, BOS, EOS, VOCABULARY = 0, 1, 2, 48
CHAT = "{{ bos_token }} w4 {{ messages[0]['content'] }}{% if add_generation_prompt %} w5{% endif %}"


class Plain:
    """A distribution in float64, with the operators as the manual defines them. `>>` stands for `~`."""

    def __init__(self, values, f=0.25):
        values = torch.as_tensor(values, dtype=torch.float64)
        self.p, self.f = values / values.sum(), f

    def __or__(self, other):
        return Plain((self.p + other.p - self.f * (self & other).p).clamp(min=0), self.f)

    def __xor__(self, other):
        return Plain(self.p * (1 - other.p / other.p.max()), self.f)

    def __and__(self, other):
        return Plain(self.p * other.p, self.f)

    def __truediv__(self, other):
        return Plain(self.p / other.p, self.f)

    def __rshift__(self, other):
        return Plain(self.p**2 / other.p, self.f)


def plain_greedy(next_logits, formula, steps, adjust=lambda answer, scores: scores):
    """`next_logits` has a function for each variant, from the answer so far to logits."""
    answer = []
    for _ in range(steps):
        merged = formula(*(Plain(one(answer).double().softmax(-1)) for one in next_logits))
        answer.append(int(adjust(answer, merged.p.log()).argmax()))
    return answer


def alone(model, ids):
    """A variant without padding or a cache."""
    return lambda answer: model(torch.tensor([[*ids, *answer]]), use_cache=False).logits[0, -1]


def words(first, count):
    return " ".join(f"w{6 + (first + 7 * index) % (VOCABULARY - 6)}" for index in range(count))


def ids_of(text):
    return [BOS, *(int(word[1:]) for word in text.split())]


def word_tokenizer(template=CHAT):
    names = ["<pad>", "<s>", "</s>", "</think>", *(f"w{index}" for index in range(4, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**SIZES, "intermediate_size": 48, "num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": {**SIZES, "n_positions": 64},  # learnt positions
    "llama": LLAMA,
    "mistral": {**LLAMA, "sliding_window": 6},
    "gemma2": {**LLAMA, "head_dim": 8, "sliding_window": 6},  # two kinds of layer
    "gpt_neo": {**SIZES, "attention_types": [[["global", "local"], 1]], "window_size": 6},  # a window in a full cache
    "bloom": SIZES,  # no position_ids
    "bart": {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.3},  # nor relative ones
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": {**LLAMA, "layer_types": ["conv", "full_attention"]},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2},  # a cache of its own, and no use for a mask
    "openai-gpt": SIZES,  # no cache
}


def new_text_model(kind="gpt2", **options):
    ids = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": None}
    options = {"initializer_range": 0.3, "tie_word_embeddings": False, **ids, **ARCHITECTURES[kind], **options}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **options)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


text_model = cache(new_text_model)


@contextmanager
def recorded(module, name="input_ids"):
    """The values of one argument in the module's calls."""
    seen = []
    hook = module.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs[name] if name in kwargs else args[0]), with_kwargs=True
    )
    try:
        yield seen
    finally:
        hook.remove()
