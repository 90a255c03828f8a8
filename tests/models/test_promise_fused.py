"""Fused attention stays on, and nothing of size L x L is built. test_gpu_costs.py counts the waits for the device."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import modeling_flash_attention_utils as flash

from tests.toys import assert_close, generate, step_logits, text

pytestmark = pytest.mark.every_family


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.names.append(str(operation))
        self.shapes += [
            part.shape for part in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(part)
        ]
        return result


def fuses_grouped_queries():
    with Operations() as seen:
        scaled_dot_product_attention(torch.ones(1, 2, 4, 8), *torch.ones(2, 1, 1, 4, 8), enable_gqa=True)
    return any("flash_attention" in name for name in seen.names)


@pytest.mark.skipif(not fuses_grouped_queries(), reason="this torch's CPU kernel takes no grouped queries")
@pytest.mark.full_attention
def test_sdpa_runs_fused_and_no_square_matrix_is_built(toy, side):
    toy = replace(toy, side=24)
    model, inputs = toy.lean(), toy.inputs(toy.prompt(1, 30), toy.prompt(1, 4), toy.prompt(0, 9), side=side)
    encoded = toy.encoded(model, inputs)
    with Operations() as seen:
        model(**encoded)
    assert sum("scaled_dot_product_flash_attention" in name for name in seen.names) == toy.depth
    shortest_stage, widest_features = 113, 4 * 32
    assert not [shape for shape in seen.shapes if sum(widest_features != size >= shortest_stage for size in shape) > 1]


def plain_flash(queries, keys, values, causal, softmax_scale, **_):
    """What a flash-attention kernel computes, on (batch, length, heads, head_dim)."""
    mask = causal_lower_right(queries.shape[1], keys.shape[1]) if causal else None
    by_head = [tensor.transpose(1, 2) for tensor in (queries, keys, values)]
    by_head[1:] = [tensor.repeat_interleave(queries.shape[2] // keys.shape[2], dim=1) for tensor in by_head[1:]]
    return scaled_dot_product_attention(*by_head, mask, scale=softmax_scale).transpose(1, 2)


def plain_flash_varlen(
    queries, keys, values, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale
):
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat(
        [
            plain_flash(queries[None, a:b], keys[None, c:d], values[None, c:d], causal, softmax_scale)[0]
            for (a, b), (c, d) in spans
        ]
    )


@pytest.mark.parametrize("batched", [False, True])
def test_transformers_flash_path_with_a_plain_kernel(toy, side, batched, monkeypatch):
    """All of the flash path but the kernel: unpadding, and the search for packed samples that gaps must not trigger."""
    kernels = plain_flash, plain_flash_varlen, None, flash._pad_input, flash._unpad_input
    imports = []
    options = flash._lazy_define_process_function(plain_flash_varlen)
    monkeypatch.setattr(
        flash, "lazy_import_flash_attention", lambda name: imports.append(name) or (kernels, (options, dict))
    )
    model, rows = toy.lean(), toy.mixed_rows() if batched else [toy.prompt()]

    def two_turns():
        inputs = toy.inputs(*rows, side=side)
        one = generate(model, inputs)
        later = toy.inputs(*(text(1, index) + row for index, row in enumerate(reversed(rows))), side=side)
        mask = torch.cat([inputs["attention_mask"], torch.ones(len(rows), 4), later["attention_mask"]], dim=1)
        return step_logits(one), model(**{**later, "attention_mask": mask}, cache=one.cache).logits

    expected = two_turns()
    model.config.text_config._attn_implementation = "flash_attention_2"
    assert_close(two_turns(), expected)
    assert set(imports) == {"flash_attention_2"}


@pytest.mark.full_attention
def test_autocast_does_not_lower_the_choosing(toy):
    model, products = toy.lean({"pruning_loc": [0]}), []
    inputs = toy.encoded(model, toy.inputs(toy.prompt()))

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten.bmm.default:  # with SDPA, only scoring multiplies batches of matrices
                products.append(args[0].dtype)
            return operation(*args, **(kwargs or {}))

    with torch.autocast("cpu", torch.bfloat16), Products():
        model(**inputs)
    assert set(products) == {torch.float32}
