"""One of the two processes of tests/models/test_tensor_parallel.py. Its arguments are a folder and a rank."""

import os
import sys
from pathlib import Path

import torch
from transformers.distributed import DistributedConfig

import leanvlm
from leanvlm.models.families import FAMILIES
from leanvlm.models.pruning.methods import METHODS
from tests.toy_families import HYBRIDS, RELATIVES, TOYS
from tests.toys import generate, step_logits

SETTINGS = [{"method": name, "keep": 0.7} for name in METHODS if name not in ("none", "downscale", "pixelprune")]
SETTINGS += [{"method": "none"}, {"keep": 0.7, "debias": True}]


def toy_of(family):
    return TOYS[family.name](depth=4 if family.name in HYBRIDS else 3)  # its fourth layer has full attention


@torch.no_grad()
def results(folder, **options):
    """Each family's logits and kept tokens. The first runs all settings, and the others two that read the heads."""
    found = {}
    for family in FAMILIES:
        toy, model = toy_of(family), leanvlm.load(folder / family.name, **options)
        projection = model.get_decoder().layers[-1].self_attn.q_proj
        assert hasattr(projection.weight, "device_mesh") == bool(options)
        further = [] if family.name in RELATIVES else [{"method": "dart"}]
        for pruning in SETTINGS if family is FAMILIES[0] else [{"keep": 0.7}, *further]:
            outputs = generate(model, toy.inputs(*toy.mixed_rows()), 2, pruning=pruning, output_pruning=True)
            kept = [stage.kept for row in outputs.pruning for stage in row.stages]
            found[f"{family.name} {pruning}"] = step_logits(outputs), kept
        if family.name in RELATIVES:
            continue
        tied = leanvlm.load(folder / f"{family.name}-tied", {"keep": 0.7}, **options)
        found[f"{family.name} tied"] = tied(**toy.inputs(toy.prompt())).logits
    return found


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), sys.argv[2]
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=int(rank), world_size=2)
    torch.save(results(folder, distributed_config=DistributedConfig(tp_size=2)), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
