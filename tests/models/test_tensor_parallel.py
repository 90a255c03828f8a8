"""Under tensor parallelism, on two CPU processes, every rank keeps the tokens and gives the logits of a plain run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from leanvlm.models.decoder.pruning_layer import all_heads
from leanvlm.models.families import FAMILIES
from tests.tensor_parallel_rank import results, toy_of
from tests.toys import assert_close

ROOT = Path(__file__).parents[2]


def save_tied(source, folder):
    """The same, with the table of embeddings as its head."""
    folder.mkdir()
    config = json.loads((source / "config.json").read_text())
    for part in (config, config.get("text_config", {})):
        part["tie_word_embeddings"] = True
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(source / "model.safetensors")
    save_file({name: weight for name, weight in weights.items() if "lm_head" not in name}, folder / "model.safetensors")


@pytest.mark.skipif(torch.__version__ < "2.7", reason="transformers cannot shard weights on an older torch")
def test_every_family_and_method(tmp_path):
    for family in FAMILIES:
        save_tied(toy_of(family).save(tmp_path / family.name), tmp_path / f"{family.name}-tied")
    command = [sys.executable, "-m", "tests.tensor_parallel_rank", tmp_path]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT, stderr=subprocess.PIPE, text=True) for rank in (0, 1)]
    try:
        expected = results(tmp_path)
        for process in ranks:
            errors = process.communicate(timeout=600)[1]
            assert process.returncode == 0, errors
    finally:
        for process in ranks:
            process.kill()
    for rank in (0, 1):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


def test_heads_that_were_split_in_another_way_are_refused():
    with pytest.raises(ValueError, match="computes 2 of its 4 heads"):
        all_heads(torch.zeros(1, 2, 5, 8), torch.nn.Linear(32, 16), 4)
