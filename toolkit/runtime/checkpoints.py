"""Telling whether a checkpoint is still the one that stored results came from."""

from hashlib import sha256
from pathlib import Path

import torch

from leanvlm.conversions.hub_source import Source, required_file
from leanvlm.conversions.shards import read_shard, shard_names

from ..storage.files import digest_of, short_digest

SAMPLED = 1 << 16
SETTINGS = ("*config.json", "tokenizer.json", "chat_template.*")


def fingerprint(source: Source) -> str:
    """Names a model by its weights: all of a small tensor, and evenly spread values of a large one."""
    digests = []
    for shard in shard_names(source):
        for name, tensor in read_shard(source, shard).items():
            values = tensor.flatten()
            if len(values) > SAMPLED:  # in runs, so that few of the file's pages are read
                values = values[: len(values) // 64 * 64].view(64, -1)[:, : SAMPLED // 64]
            digests.append(sha256(f"{name}{tuple(tensor.shape)}".encode() + values.float().numpy().tobytes()).digest())
    return sha256(b"".join(sorted(digests))).hexdigest()[:32]


def weights_digest(source: Source) -> str | None:
    """Of every value of a folder's weights, and of its adapter. A repository's commit says as much."""
    if not Path(source).is_dir():
        return None
    digests = [digest_of(file) for file in Path(source).glob("adapter_model.*")]
    for shard in shard_names(source):
        for name, tensor in read_shard(source, shard).items():
            digests.append(name + sha256(tensor.contiguous().flatten().view(torch.uint8).numpy().data).hexdigest())
    return short_digest(sorted(digests))


def revision(source: Source) -> str:
    """What changes when the checkpoint does: a folder's file sizes and times, or the Hub's commit."""
    if not Path(source).is_dir():
        return Path(required_file(source, "config.json")).parent.name
    files = [file for file in sorted(Path(source).iterdir()) if file.is_file()]
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return sha256(repr(stamps).encode()).hexdigest()


def identity(source: Source) -> str:
    """As `revision`, but a copy of a folder has the same: it is of the weights, the configs and the tokenizer."""
    if not Path(source).is_dir():
        return revision(source)
    files = sorted(file for pattern in SETTINGS for file in Path(source).glob(pattern))
    return sha256("".join([fingerprint(source), *map(digest_of, files)]).encode()).hexdigest()
