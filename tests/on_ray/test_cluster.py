"""Two Ray nodes on loopback give what one process gives, whoever is killed. `make test-ray` runs these."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster
from ray.data.checkpoint import CheckpointConfig

import leanvlm
from leanvlm.integrations.ray import Answerer
from tests.qwen_toys import page
from tests.toolkit.conftest import cli, here, llava, retriever  # noqa: F401
from tests.toolkit.launching import PATIENCE
from tests.toolkit.requesting import batch_command, picture, read_lines, requests, write_lines

pytestmark = pytest.mark.usefixtures("here")
NODE = {"num_cpus": 1, "object_store_memory": 200 << 20}


@pytest.fixture(scope="module")
def cluster():
    own = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
    own.add_node(**NODE)
    yield own
    own.shutdown()


def run(*arguments):
    """Its exit status and stdout."""
    done = subprocess.run([sys.executable, "-m", "leanvlm", *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    return done.returncode, done.stdout


def wait_for_lines(count, driver):
    deadline, answers = time.monotonic() + PATIENCE, Path("answers.jsonl")
    while (lines := answers.exists() and answers.read_text().count("\n")) < count:
        assert driver.poll() is None and time.monotonic() < deadline
        time.sleep(0.1)
    return lines


def test_2000_requests_survive_the_death_of_a_node_and_of_the_driver(cluster, request):
    model, words = request.getfixturevalue("llava"), [f"w{number}" for number in range(20, 70)]
    requests(0)
    asked = [{"image": f"{n % 4}.png", "question": f"{words[n % 50]} {words[n // 50]}"} for n in range(2000)]
    asked[700]["image"] = "missing.png"
    write_lines(asked)
    command = batch_command(model, "--ray", cluster.address, "--max-new-tokens", 2)
    with subprocess.Popen([sys.executable, "-m", "leanvlm", *map(str, command)]) as driver:
        try:
            before = wait_for_lines(400, driver)
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            wait_for_lines(before + 400, driver)
        finally:
            driver.kill()
    cluster.add_node(**NODE)
    status, out = run(*command)
    counts = json.loads(out)
    assert (status, counts["failed"], counts["earlier"] + counts["answered"]) == (1, 1, 1999)
    assert 700 < counts["earlier"] < 1999
    request.getfixturevalue("cli")(*batch_command(model, "--max-new-tokens", 2, out="plain.jsonl"))
    assert read_lines() == read_lines("plain.jsonl")


def test_a_job_ends_though_a_node_is_lost_for_good(cluster, request):
    write_lines([{"images": [], "question": f"w{20 + n % 50} w{20 + n // 50}"} for n in range(800)])
    command = batch_command(request.getfixturevalue("llava"), "--ray", cluster.address)
    with subprocess.Popen([sys.executable, "-m", "leanvlm", *map(str, command)]) as driver:
        try:
            wait_for_lines(200, driver)
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            assert driver.wait(PATIENCE) == 0
        finally:
            driver.kill()
            cluster.add_node(**NODE)
    assert [line["number"] for line in read_lines() if "answer" in line] == [*range(1, 801)]


def test_index(cluster, request):
    Path("shelf").mkdir()
    page(64, 96, 1).save("shelf/a.png")
    page(64, 64, 5).save("shelf/b.tiff", save_all=True, append_images=[page(64, 32, seed) for seed in range(6, 9)])
    arguments = (
        "index",
        "shelf",
        "--model",
        request.getfixturevalue("retriever"),
        "--max-pixels",
        6144,
        "--min-pixels",
        64,
    )
    assert run(*arguments, "--out", "shared", "--ray", cluster.address, "--dtype", "float32")[0] == 0
    request.getfixturevalue("cli")(*arguments, "--out", "plain", "--dtype", "float32")
    plain, shared = map(leanvlm.PageIndex.open, ("plain", "shared"))
    assert len(plain.pages) == 5 and (shared.pages, shared.vectors.tolist()) == (plain.pages, plain.vectors.tolist())


def test_map_batches_resumes_from_rays_checkpoint(cluster, request):
    cluster.add_node(**NODE | {"num_cpus": 3})  # the checkpoint's actor and ours must leave room for Ray's tasks
    model = str(request.getfixturevalue("llava"))
    rows = [{"id": n, "image": str(Path.cwd() / f"{n}.png")} for n in range(12)]
    for row in rows[1:]:
        picture(row["id"]).save(row["image"])
    options = {"model": model, "question": "w20", "options": {"max_new_tokens": 3}, "dtype": "float32"}
    with ray.init(cluster.address):
        context, folder = ray.data.DataContext.get_current(), Path.cwd()
        ray.data.from_items(rows).write_parquet(f"{folder}/rows")
        kept = {"checkpoint_path": str(folder / "checkpoint"), "delete_checkpoint_on_success": False}
        context.checkpoint_config = CheckpointConfig(id_column="id", **kept)
        for count in (5, 12):
            shares = ray.data.read_parquet(f"{folder}/rows").filter(lambda row, count=count: row["id"] < count)
            answered = shares.map_batches(Answerer, fn_constructor_kwargs=options, batch_size=4, concurrency=1)
            answered.write_parquet(f"{folder}/answers")
        context.checkpoint_config = None
        written = sorted(ray.data.read_parquet(f"{folder}/answers").take_all(), key=lambda row: row["id"])
    expected = Answerer(**options)({name: [row[name] for row in rows] for name in rows[0]})
    assert [row["id"] for row in written] == [*range(12)] and written[0]["error"]
    assert [row["answer"] for row in written] == [*expected["answer"]]
