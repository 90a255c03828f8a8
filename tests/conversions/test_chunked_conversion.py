import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import leanvlm
from leanvlm.cli.main import main
from tests.qwen_toys import BACKBONES, WORDS, model_and_stock, page, save_published, stock_config, tokenizer
from tests.remote import run_without_leanvlm
from tests.toy_families import TOYS
from tests.toys import assert_close

REMOTE = """
sys.modules["torchvision"] = None
import torch
from transformers import AutoModel, AutoProcessor

model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
processor = AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=True)
torch.save((model(**processor(images="page.png")).embeddings, model.encode_queries("a b").tolist()), "results.pt")
model.save_pretrained("again")
processor.save_pretrained("again")
"""


@pytest.mark.parametrize("head_apart", [False, True])
def test_the_published_layout(tmp_path, capfd, head_apart):
    source, (expected, _) = save_published(tmp_path / "source"), model_and_stock("qwen3_5")
    if head_apart:
        weights = load_file(source / "model.safetensors")
        save_file(
            {"contextual_projection.weight": weights.pop("contextual_projection.weight")},
            source / "contextual_head.safetensors",
        )
        save_file({name: value.clone() for name, value in weights.items()}, source / "model.safetensors")
    with pytest.raises(ValueError, match="leanvlm convert"):
        leanvlm.load(source)
    assert main(["convert", str(source), str(tmp_path / "out")]) == 0
    assert "not trained" not in capfd.readouterr().err + (tmp_path / "out" / "README.md").read_text()
    model = transformers.AutoModel.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    options = {"chunks": 3, "min_pixels": 64, "int8": False}
    assert_close(model.encode_images(page(64, 96), **options), expected.encode_images(page(64, 96), **options))
    assert (model.own_processor().query_length, model.config.pruning["method"]) == (6, "none")
    assert not [file for file in (tmp_path / "out").iterdir() if b"their_code" in file.read_bytes()]
    half = leanvlm.load(tmp_path / "out", dtype=torch.bfloat16)
    assert (half.visual.dtype, half.contextual_projection.weight.dtype) == (torch.bfloat16, torch.float32)
    assert (
        half.score(half.encode_images(page(64, 96), **options)[0], model.encode_images(page(64, 96), **options)).min()
        > 0.95
    )


@pytest.mark.parametrize("kind", BACKBONES)
def test_a_stock_checkpoint_gains_three_tokens_and_says_that_it_is_untrained(tmp_path, capfd, kind):
    stock = transformers.AutoModelForImageTextToText.from_config(stock_config(kind, is_causal=True))
    stock.save_pretrained(tmp_path / "source", max_shard_size="40KB")
    tokenizer(for_retrieval=False).save_pretrained(tmp_path / "source")
    source, out, copy = (str(tmp_path / name) for name in ("source", "out", "copy"))
    if kind not in TOYS:  # plain `convert` makes a model that answers of the others
        assert main(["convert", source, out]) == 2
        assert "--family chunked" in capfd.readouterr().err
    for arguments in (["--family", "chunked", source, out, "--keep", "0.5"], [out, copy]):
        assert main(["convert", *arguments]) == 0
        assert "not trained for retrieval" in capfd.readouterr().err
    assert "not trained for retrieval" in (tmp_path / "copy" / "README.md").read_text()
    model = leanvlm.load(copy)
    weights, table = model.state_dict(), model.language_model.embed_tokens.weight
    assert torch.equal(weights.pop("contextual_projection.weight"), torch.eye(32))
    weights["language_model.embed_tokens.weight"] = table[: len(WORDS)]
    torch.testing.assert_close(weights, stock.model.state_dict(), atol=0, rtol=0)
    assert (len(table), model.config.text_config.is_causal, model.config.pruning["method"]) == (15, False, "divprune")
    assert model.prepare_images(page(64, 96))["input_ids"].unique().tolist() == [3, 4, 5, 13, 14]
    assert model.encode_images(page(64, 96))[0].shape == (8, 32)


def test_offloading_changes_nothing(tmp_path):
    out = leanvlm.convert(save_published(tmp_path / "source"), tmp_path / "out", {"method": "visionzip"})
    places = {"visual": "disk", "language_model": "disk", "contextual_projection": "cpu"}
    models = leanvlm.load(out), leanvlm.load(out, device_map=places, offload_folder=tmp_path / "offloaded")
    assert models[1].device.type == "meta"
    assert_close(*(model.encode_images(page(64, 96), int8=False, min_pixels=64) for model in models))
    assert_close(*(model.encode_queries("a b", int8=False) for model in models))


@pytest.mark.slow
def test_it_loads_without_leanvlm_and_still_does_after_saving(tmp_path):
    out = leanvlm.convert(save_published(tmp_path / "source"), tmp_path / "out", {"method": "visionzip"})
    page(64, 96).save(tmp_path / "page.png")
    model = leanvlm.load(out)
    expected = model(**model.prepare_images(tmp_path / "page.png")).embeddings, model.encode_queries("a b").tolist()
    for name in ("out", "again"):
        run_without_leanvlm(REMOTE, name, folder=tmp_path)
        assert_close(torch.load(tmp_path / "results.pt"), expected)
    example = re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1]
    assert run_without_leanvlm(example, folder=tmp_path).startswith("tensor([[")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"embedding_dim": 7}, "1 of the wrong shape"),
        ({"document_prefix": "[X] "}, "not in the vocabulary"),
        ({"image_token_id": 9}, "is 4 in its tokenizer and 9 in its config"),
        ({"model_type": "llama"}, "For retrieval it must be one of"),
    ],
)
def test_a_faulty_source_is_refused(tmp_path, changes, reason):
    config = save_published(tmp_path / "source") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ValueError, match=reason):
        leanvlm.convert(tmp_path / "source", tmp_path / "out", family="chunked")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
