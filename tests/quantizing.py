"""Quantizers that run on a CPU, and the plain weights that a quantized model stands for."""

import pytest
import torch
from transformers import BitsAndBytesConfig, TorchAoConfig

QUANTIZERS = ("nf4", "torchao", "llm_int8")
WEIGHTS_ONLY = QUANTIZERS[:2]  # the third rounds each layer's input too


def quantization(name, skip=None):
    """`skip` replaces transformers' own list of modules that are left alone."""
    if name == "torchao":
        return TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(), skip)
    pytest.importorskip("bitsandbytes")
    four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return BitsAndBytesConfig(**four_bits if name == "nf4" else {"load_in_8bit": True}, llm_int8_skip_modules=skip)


def dequantized(model):
    """Call it before the model has run, which moves LLM.int8()'s scales."""
    weights = {name: _plain(weight) for name, weight in model.named_parameters(remove_duplicate=False)}
    assert any(type(weight) is not torch.nn.Parameter for weight in model.get_decoder().parameters())
    return weights


def _plain(weight):
    if hasattr(weight, "quant_state"):
        return pytest.importorskip("bitsandbytes.functional").dequantize_4bit(weight.data, weight.quant_state)
    if hasattr(weight, "SCB"):
        return weight.data * weight.SCB[:, None] / 127
    return weight.qdata * weight.scale if hasattr(weight, "qdata") else weight.data
