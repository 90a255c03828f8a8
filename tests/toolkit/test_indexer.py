import torch

import leanvlm
from leanvlm.cli.main import main
from leanvlm.retrieval.index_store import joined, read_manifest, read_parts, write_manifest
from leanvlm.retrieval.indexing import Indexer, locked
from tests.qwen_toys import page, save_published


def test_indexing_from_python_stores_what_the_command_does(tmp_path):
    model, scans = leanvlm.convert(save_published(tmp_path / "source"), tmp_path / "model"), tmp_path / "scans"
    scans.mkdir()
    page(64, 96).save(scans / "good.png")
    (scans / "bad.png").write_text("no image")
    assert main(["index", str(scans), "--model", str(model), "--out", str(tmp_path / "a"), "--dtype", "float32"]) == 1
    manifest, events = read_manifest(tmp_path / "a"), []
    with locked(tmp_path / "b"):
        write_manifest(tmp_path / "b", manifest)
        indexer = Indexer(tmp_path / "b", manifest, lambda: leanvlm.load(model))
        for file in sorted(scans.iterdir()):
            indexer.add(file, lambda: events.append("page"), lambda error: events.append(type(error)))
        indexer.finish([scans])
    assert (events, indexer.counts["encoded"]) == ([ValueError, "page"], 1)
    ours, theirs = (joined(read_parts(tmp_path / name)) for name in "ba")
    assert ours.pages == theirs.pages
    assert torch.equal(ours.vectors, theirs.vectors)
