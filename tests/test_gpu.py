"""What needs a CUDA device. The truth is the same model on the CPU, in float32.

tests/models/test_two_devices.py has more, which also run on simulated devices.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate.utils import send_to_device
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import BatchFeature, CompileConfig
from transformers import modeling_flash_attention_utils as flash
from transformers.utils import is_flash_attn_2_available

import leanvlm
from leanvlm.models.pruning.methods import METHODS
from tests.device_maps import device_map
from tests.qwen_toys import BACKBONES, model_and_stock, page
from tests.toolkit.engine.test_loop import engine_of
from tests.toolkit.requesting import asking
from tests.toy_families import TOYS
from tests.toys import generate, step_logits, text

pytestmark = pytest.mark.gpu

CUT = 2
LIGHT = {"keep": 0.95, "pruning_loc": [5]}  # so that a near-tie flipped by rounding moves the logits little
FOR_ANY_TOWER = sorted(METHODS.keys() - {"auto", "downscale", "pixelprune"})


@pytest.fixture(autouse=True)
def _exact_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def on_gpu(inputs, dtype=torch.float32):
    return send_to_device(dict(BatchFeature(inputs).to(dtype)), "cuda")


def assert_as_on_the_cpu(model, toy, inputs, device="cuda", tokens=3, **options):
    expected = generate(toy.lean(), inputs, tokens, **options)
    outputs = generate(model, send_to_device(inputs, device), tokens, **options)
    torch.testing.assert_close(step_logits(outputs).cpu(), step_logits(expected), atol=2e-3, rtol=1e-3)


def assert_follows_float32(model, toy, side):
    inputs = toy.inputs(*toy.mixed_rows(), side=side)
    expected = generate(toy.lean(LIGHT), inputs, 1)
    outputs = generate(model, on_gpu(inputs, model.dtype), 3)
    assert outputs.cache.layers[-1].keys.dtype == model.dtype
    assert step_logits(outputs).isfinite().all()
    assert torch.cosine_similarity(outputs.logits[0].cpu(), expected.logits[0]).min() > 0.95
    more = text(3).ids.expand(4, -1).cuda()
    caches = [one(**given).cache for one, given in ((model, on_gpu(inputs, model.dtype)), (toy.lean(LIGHT), inputs))]
    later = model(more, cache=caches[0]).logits.float().cpu(), toy.lean()(more.cpu(), cache=caches[1]).logits
    assert torch.cosine_similarity(*later, dim=-1).mean() > 0.95


@pytest.mark.parametrize("method", FOR_ANY_TOWER)
def test_each_method_in_float32(toy, method):
    assert_as_on_the_cpu(toy.lean().cuda(), toy, toy.inputs(*toy.mixed_rows()), pruning={"method": method})


def test_beams(toy):
    assert_as_on_the_cpu(toy.lean().cuda(), toy, toy.inputs(*toy.mixed_rows()), num_beams=2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(toy, side, dtype):
    assert_follows_float32(toy.lean(LIGHT).to("cuda", dtype), toy, side)


def test_a_first_prompt_runs_on_sdpas_flash_kernel_alone(toy, side):
    model = toy.lean().to("cuda", torch.float16)
    inputs = toy.encoded(model, on_gpu(toy.inputs(*toy.mixed_rows(), side=side), torch.float16))
    expected = model(**inputs).logits
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # it raises if given a mask
        assert torch.cosine_similarity(model(**inputs).logits.float().flatten(), expected.float().flatten(), 0) > 0.95


def torch_flash(queries, keys, values, causal, softmax_scale, **_):
    return torch_flash_varlen(queries, keys, values, None, None, queries.shape[1], keys.shape[1], causal, softmax_scale)


def torch_flash_varlen(
    queries, keys, values, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale
):
    sizes = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(queries, keys, values, *sizes, 0.0, causal, False, scale=softmax_scale)[0]


def test_flash_attention_2(toy, side, monkeypatch):
    """Without the flash-attn package, transformers' flash code runs on the FlashAttention-2 kernel within torch."""
    if not is_flash_attn_2_available():
        kernels = torch_flash, torch_flash_varlen, None, flash._pad_input, flash._unpad_input
        options = flash._lazy_define_process_function(torch_flash_varlen)
        monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda name: (kernels, (options, dict)))
    model = toy.lean(LIGHT).to("cuda", torch.float16)
    model.config.text_config._attn_implementation = "flash_attention_2"
    assert_follows_float32(model, toy, side)


@pytest.mark.parametrize("places", [(0, "cpu", CUT), ("cpu", 0, CUT), (0, "disk", CUT - 1)], ids=str)
def test_weights_offloaded_from_the_gpu(toy, checkpoint, places, tmp_path):
    model = leanvlm.load(checkpoint, device_map=device_map(toy.lean(), *places), offload_folder=tmp_path)
    assert {weight.device.type for weight in model.parameters()} == {"cuda", "meta"}
    for pruning in ({"pruning_loc": [CUT, 5]}, {"method": "visionzip"}):
        assert_as_on_the_cpu(model, toy, toy.inputs(*toy.mixed_rows()), pruning=pruning)


def test_an_automatic_map_across_gpu_and_cpu(toy, checkpoint):
    size = sum(weight.nbytes for weight in toy.lean().parameters())
    model = leanvlm.load(
        checkpoint, toy.lean().config.pruning, device_map="auto", max_memory={0: size * 2 // 3, "cpu": 2 * size}
    )
    assert set(model.hf_device_map.values()) == {0, "cpu"}
    assert_as_on_the_cpu(model, toy, toy.inputs(*toy.mixed_rows()))


def test_more_stages_do_not_wait_for_the_gpu_more_often(toy):
    model, inputs, waits = toy.lean().cuda(), on_gpu(toy.inputs(*toy.mixed_rows())), []
    for layers in ([1], [1], [1, 3, 5]):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model(**inputs, pruning={"pruning_loc": layers})
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchroniz" in str(warning.message) for warning in seen))
    assert 0 < waits[1] == waits[2]


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
@pytest.mark.compiles
def test_unpruned_a_static_cache_is_compiled_as_in_the_stock_model(family):
    toy = TOYS[family](depth=2)
    model, inputs = toy.lean({"method": "none"}), toy.inputs(toy.prompt())
    expected = generate(model, inputs, 4)
    outputs = generate(model.cuda(), on_gpu(inputs), 4, cache_implementation="static")
    assert torch.equal(outputs.sequences.cpu(), expected.sequences)


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
@pytest.mark.compiles
def test_pruned_steps_on_a_static_cache_are_one_cuda_graph(family):
    toy, static = TOYS[family](depth=3), {"cache_implementation": "static"}
    plain, model = toy.lean({"pruning_loc": [1]}), toy.lean({"pruning_loc": [1]}).cuda()
    torch.compiler.reset()
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for inputs in (toy.inputs(*toy.mixed_rows()), toy.inputs(toy.prompt(1, 200), toy.prompt(), text(3), text(4))):
        outputs = generate(model, on_gpu(inputs), 6, **static, compile_config=CompileConfig(fullgraph=True))
        expected = step_logits(generate(plain, inputs, 6))
        torch.testing.assert_close(step_logits(outputs).cpu(), expected, atol=2e-3, rtol=1e-3)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen3_vl"])
@pytest.mark.compiles
def test_the_engine_replays_graphs_on_another_thread(family):
    engine = engine_of(TOYS[family](depth=4))
    engine = leanvlm.Engine(engine.model.cuda(), processor=engine.processor, compile=True, cache_bytes=0)
    plain = leanvlm.Engine(engine.model, processor=engine.processor)
    methods = ("sparsevlm", "visionzip", "none", "fastv") * 3
    requests = [{"messages": asking(seed), "pruning": {"method": name}} for seed, name in enumerate(methods)]
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
        warnings.filterwarnings("error", "Compiling failed|The model runs")
        replies = thread.submit(engine.answer_batch, requests, max_new_tokens=8).result()
    expected = plain.answer_batch(requests, max_new_tokens=8)
    assert [one.token_ids for one in replies] == [one.token_ids for one in expected]


@pytest.mark.parametrize(
    ("dtype", "kernel"),
    [
        (torch.float32, SDPBackend.EFFICIENT_ATTENTION),
        (torch.bfloat16, SDPBackend.EFFICIENT_ATTENTION),
        (torch.bfloat16, SDPBackend.CUDNN_ATTENTION),
    ],
    ids=str,
)
def test_the_merging_tower_runs_on_each_fused_kernel_alone(dtype, kernel):
    """Tiles of random numbers of groups, whose biases would start anywhere if they were slices of one tensor."""
    tower = TOYS["idefics3"](tower_spread=0.2).lean().model.vision_model
    random = torch.Generator().manual_seed(0)
    tiles = torch.randn(11, 3, 24, 24, generator=random)
    group_ids = torch.stack([torch.randint(3 + 14 * tile, (144,), generator=random) for tile in range(11)])
    expected = tower.run_groups(tiles, group_ids).last
    with sdpa_kernel(kernel):
        actual = tower.to("cuda", dtype).run_groups(tiles.to("cuda", dtype), group_ids).last
    assert torch.cosine_similarity(actual.float().cpu(), expected, dim=2).min() > 0.98


@pytest.mark.parametrize("family", ["llava_onevision", "qwen2_5_vl", "qwen3_vl"])
def test_video(family):
    toy = TOYS[family]()
    assert_as_on_the_cpu(toy.lean().cuda(), toy, toy.inputs(text(2) + toy.video(0) + toy.prompt(), toy.prompt()))


@pytest.mark.parametrize("kind", BACKBONES)
def test_the_retrieval_model(kind):
    model, pages = model_and_stock(kind)[0], [page(64, 96), page(48, 64, 1)]
    expected = model.encode_images(pages, pruning={"method": "divprune", "keep": 0.5})
    for ours, theirs in zip(
        model.cuda().encode_images(pages, pruning={"method": "divprune", "keep": 0.5}), expected, strict=True
    ):
        assert abs(ours.astype(int) - theirs).max() <= 1
