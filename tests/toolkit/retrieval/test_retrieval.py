import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import leanvlm
from leanvlm.processors.media.page_files import open_pages
from leanvlm.retrieval import indexing, page_index
from leanvlm.retrieval.index_store import part_files
from tests.qwen_toys import page

SMALL = ["--chunks", 3, "--min-pixels", 64, "--max-pixels", 64 * 96]
OPTIONS = {"chunks": 3, "min_pixels": 64, "max_pixels": 64 * 96}
ENCRYPTED = b"""%PDF-1.4
1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj
2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]>> endobj
trailer <</Root 1 0 R/ID[(a)(a)]/Encrypt <</Filter/Standard/V 1/R 2/P -4/O(KEY)/U(KEY)>> >>
%%EOF""".replace(b"KEY", b"k" * 32)


@pytest.fixture(scope="module")
def model(retriever):
    return retriever


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    """7 pages in 4 files, and what is no page."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shelf" / "größe 2").mkdir(parents=True)
    page(640, 960).save("shelf/a.png")
    page(48, 16, 1).save("shelf/größe 2/b.JPG")
    page(64, 64, 2).save("shelf/c.pdf", save_all=True, append_images=[page(64, 96, 3), page(96, 64, 4)], resolution=75)
    page(40, 40, 5).save("shelf/d.tiff", save_all=True, append_images=[page(56, 40, 6)])
    for name in ("notes.txt", "._a.png"):
        (tmp_path / "shelf" / name).write_text("no page")
    return tmp_path / "shelf"


@pytest.fixture
def index(cli, model, shelf):
    def run(*flags, out="index", status=0):
        code, printed, said = cli(
            "index", shelf, "--model", model, "--out", out, *SMALL, "--dtype", "float32", "--json", *flags
        )
        assert code == status, said
        return json.loads(printed) if printed else said

    return run


def counts(result):
    return result["encoded"], result["unchanged"], result["removed"]


def contents(folder="index"):
    opened = leanvlm.PageIndex.open(folder)
    return {
        (Path(one.path).name, one.page): vectors.tolist()
        for one, vectors in zip(opened.pages, opened.vectors, strict=True)
    }


def test_hits_are_those_of_the_models_own_scores(cli, index, model, shelf):
    assert counts(index()) == (7, 0, 0)
    loaded, images = leanvlm.load(model), {}
    for file in (shelf / "a.png", shelf / "größe 2" / "b.JPG", shelf / "c.pdf", shelf / "d.tiff"):
        with open_pages(file) as pages:
            images |= {(str(file), number): pages.read(number) for number in range(1, pages.total + 1)}
    vectors, query = loaded.encode_images([*images.values()], 1, **OPTIONS), loaded.encode_queries("a b")
    scores = dict(zip(images, loaded.score(query, vectors)[0].tolist(), strict=True))
    hits = json.loads(cli("search", "index", "a b", "--top", 99, "--json", "--dtype", "float32")[1])["hits"]
    assert [(hit["file"], hit["page"]) for hit in hits] == sorted(scores, key=scores.get, reverse=True)
    for hit in hits:
        key = hit["file"], hit["page"]
        assert hit["score"] == pytest.approx(scores[key], abs=1e-5)
        assert hit["band"] == loaded.score(query, vectors[[*images].index(key)]).argmax()
        assert tuple(hit["size"]) == images[key].size
    assert images[str(shelf / "c.pdf"), 2].size == pytest.approx((1155, 1733), abs=1)  # two million pixels
    assert images[str(shelf / "d.tiff"), 2].size == (56, 40)
    assert cli("search", "index", "a b", "--top", 2)[1].count(str(shelf)) == 2


def test_a_band_finds_itself_and_its_box_is_in_the_originals_pixels(index, monkeypatch):
    index()
    opened = leanvlm.PageIndex.open("index")
    monkeypatch.setattr(page_index, "VALUES_AT_ONCE", 100)  # several blocks, the last one short
    for band, box in enumerate([(0, 0, 640, 320), (0, 320, 640, 640), (0, 640, 640, 960)]):
        (hit,) = opened.search(opened.vectors[0, band], top=1)
        assert (hit.file.name, hit.band, hit.box, hit.score) == ("a.png", band, box, pytest.approx(1))
    short = next(place for place, one in enumerate(opened.pages) if one.path.endswith("b.JPG"))
    worst = next(hit for hit in opened.search(-opened.vectors[short].float().sum(0), 99) if hit.file.name == "b.JPG")
    assert (worst.score < 0, worst.band < 2) == (True, True)  # its missing third band does not score 0


def test_drawing(cli, index, shelf):
    index()
    hits = json.loads(cli("search", "index", "a", "--top", 7, "--json", "--draw")[1])["hits"]
    for rank, hit in enumerate(hits, 1):
        with open_pages(Path(hit["file"])) as pages:
            changed = (np.asarray(Image.open(f"hits/hit-{rank}.png")) != np.asarray(pages.read(hit["page"]))).any(
                (1, 2)
            )
        assert changed.nonzero()[0].tolist() == [*range(hit["box"][1], hit["box"][3])]
    assert cli("search", "index", "a", "--draw", "best.png")[0] == 0
    assert Path("best.png").read_bytes() == Path("hits/hit-1.png").read_bytes()
    assert "would replace the indexed page" in cli("search", "index", "a", "--draw", shelf / "a.png")[2]
    Path(hits[0]["file"]).write_bytes(b"other")
    assert "has changed since" in cli("search", "index", "a", "--draw")[2]


def test_only_what_changed_is_encoded_again(cli, index, shelf, monkeypatch):
    index()
    with monkeypatch.context() as patch:
        patch.setattr("leanvlm.runtime.loader.load", None)
        assert counts(json.loads(cli("index", shelf, "--out", "index", "--json")[1])) == (0, 7, 0)
    page(64, 96, 9).save("shelf/a.png")
    page(64, 96, 3).save("shelf/c.pdf", save_all=True, append_images=[page(64, 64, 8)], resolution=75)
    (shelf / "d.tiff").rename(shelf / "e.tiff")
    assert counts(index()) == (2, 4, 2)
    index(out="fresh")
    assert (contents(), len(contents()), len(part_files(Path("index")))) == (contents("fresh"), 6, 1)
    page(32, 32).save("other.png")
    assert counts(json.loads(cli("index", "other.png", "--out", "index", "--json")[1])) == (1, 0, 0)
    assert len(contents()) == 7


def test_an_index_moves_with_its_pages_and_takes_its_model_from_elsewhere(cli, index, model, tmp_path):
    index("--keep", 0.5, "--model", shutil.copytree(model, tmp_path / "copy"))
    (tmp_path / "moved").mkdir()
    for name in ("index", "shelf", "copy"):
        shutil.move(name, "moved")
    assert "name it with --model" in cli("search", "moved/index", "a")[2]
    hits = json.loads(cli("search", "moved/index", "a", "--model", model, "--json")[1])["hits"]
    assert all(Path(hit["file"]).is_file() for hit in hits)
    assert counts(json.loads(cli("index", "moved/shelf", "--out", "moved/index", "--model", model, "--json")[1])) == (
        0,
        7,
        0,
    )


def test_an_interruption_at_any_step_loses_nothing(cli, index, monkeypatch):
    monkeypatch.setattr(indexing, "PARTS_AT_MOST", 4)
    index(out="whole")
    for moment in range(1, 99):
        shutil.rmtree("index", ignore_errors=True)
        steps = []

        def failing(real, steps=steps, moment=moment):
            def step(path, *args, **kwargs):
                if real.__name__ == "replace" or path.name.startswith("pages-"):
                    steps.append(path)
                    if len(steps) == moment:
                        raise KeyboardInterrupt
                return real(path, *args, **kwargs)

            return step

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, failing(getattr(Path, name)))
            try:
                index(status=130)
            except AssertionError:
                break
        saved = len(contents()) if Path("index/manifest.json").exists() else 0
        assert counts(index()) == (7 - saved, saved, 0)
        assert contents() == contents("whole")
    assert 15 < moment < 98


def test_a_killed_process_resumes_and_a_second_writer_is_refused(index, model, shelf):
    for number in range(150):
        page(64, 96, 100 + number).save(shelf / f"more-{number}.png")
    command = [
        sys.executable,
        "-m",
        "leanvlm",
        "index",
        shelf,
        "--model",
        model,
        "--out",
        "index",
        *SMALL,
        "--dtype",
        "float32",
    ]
    with subprocess.Popen([*map(str, command)], stderr=subprocess.DEVNULL) as process:
        while len(part_files(Path("index"))) < 3 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    saved = len(contents())
    with indexing.locked(Path("index")):
        assert "Another process" in index(status=2)
    assert 3 <= saved < 157
    assert counts(index()) == (157 - saved, saved, 0)


def test_files_that_cannot_be_read_are_named_and_skipped(cli, index, shelf, monkeypatch):
    (shelf / "locked.pdf").write_bytes(ENCRYPTED)
    (shelf / "cut.pdf").write_bytes((shelf / "c.pdf").read_bytes()[:300])
    (shelf / "cut.png").write_bytes((shelf / "a.png").read_bytes()[:3000])
    (shelf / "empty.tif").touch()
    (shelf / "link.png").symlink_to("absent.png")
    page(402, 2).save(shelf / "strip.png")
    result = index(status=1)
    reasons = [
        "cut.pdf is damaged",
        "cut.png is damaged",
        "empty.tif is not an image",
        "link.png is not a file",
        "locked.pdf is encrypted",
        "strip.png, page 1: Its size",
    ]
    assert [reason in line for reason, line in zip(reasons, result["skipped"], strict=True)] == [True] * 6
    assert (counts(result), len(contents())) == ((7, 0, 0), 7)
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    status, _, said = cli("index", shelf / "cut.pdf", "--out", "index")
    assert (status, "pip install pypdfium2" in said) == (1, True)


def test_another_model_other_settings_and_a_newer_format_are_refused(cli, index, model, shelf, tmp_path):
    index()
    other, before = leanvlm.load(model), contents()
    with torch.no_grad():
        other.contextual_projection.weight[3, 3] += 0.01
    other.save_pretrained(shutil.copytree(model, "other"))
    assert "another model" in index("--model", "other", status=2)
    assert "another model" in cli("search", "index", "a", "--model", "other")[2]
    assert "has the settings" in index("--chunks", 4, status=2)
    assert "has the settings" in index("--skip-blank", status=2)
    assert "holds something other" in index(out=shelf, status=2)
    assert "before any question" in index("--method", "fastv", out="new", status=2)
    assert (contents(), Path("new").exists()) == (before, False)
    for arguments, reason in [
        (["index", "absent", "--out", "index"], "no file or folder absent"),
        (["index", shelf, "--out", "new"], "needs --model"),
        (["search", shelf, "a"], "is not an index"),
        (["search", "index", " "], "query is empty"),
        (["ask", shelf / "a.png", "a", "--model", model], "is a retrieval model"),
    ]:
        status, _, said = cli(*arguments)
        assert (status, reason in said) == (2, True)
    (file,), manifest = part_files(tmp_path / "index"), tmp_path / "index" / "manifest.json"
    file.write_bytes(file.read_bytes()[:-9])
    assert f"{file.name} is damaged" in cli("search", "index", "a")[2]
    manifest.write_text('{"format": 3}')
    assert "format 3" in index(status=2)
    assert "Upgrade leanvlm" in cli("search", "index", "a")[2]


def test_auto_goes_on_with_the_first_releases_skip_blank(index):
    index("--skip-blank")
    assert index("--method", "auto")["encoded"] == 0
    index("--method", "pixelprune", out="predicted")
    assert "has the settings" in index("--method", "auto", out="predicted", status=2)
