"""Several real processes give what one gives."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch

import leanvlm
from leanvlm.runtime.processes import ProcessGroup, process_group
from tests.qwen_toys import page
from tests.toolkit.launching import command, launch, started
from tests.toolkit.requesting import batch_command, model_flags, read_lines, requests, write_lines

pytestmark = pytest.mark.usefixtures("here")


def meet(rank, count):
    """Wait until `count` processes have come here, so that each must have taken some work."""
    Path(f"{rank}.working").touch()
    while len([*Path().glob("*.working")]) < count:
        time.sleep(0.01)


def squares():
    with process_group() as processes:

        def work(number):
            meet(processes.rank, processes.size)
            print(number)
            return number**2

        for count in (7, 2, 1, 0):
            done = []
            results = processes.map(
                range(100 * count, 101 * count) if processes.leads else range(count), work, done.append
            )
            assert results == [number**2 for number in range(100 * count, 101 * count)]
            assert len(done) == count * processes.leads


def test_each_item_is_worked_on_once_whatever_their_number():
    results = launch(3, squares)
    assert [status for status, *_ in results] == [0, 0, 0], results
    assert all(out for _, out, _ in results)
    assert sorted(int(word) for _, out, _ in results for word in out.split()) == [100, 200, 201, *range(700, 707)]


def dying(victim, how):
    def work(_):
        meet(processes.rank, 2)
        if processes.rank == victim and how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if processes.rank == victim:
            raise ValueError("its own fault")

    with process_group() as processes:
        processes.map(range(5), work, bool)


@pytest.mark.parametrize("how", ["killed", "raises"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_process_that_fails_does_not_hang_the_other(victim, how):
    results = launch(2, dying, victim, how)
    assert results[victim][0] == (-signal.SIGKILL if how == "killed" else 1)
    status, _, said = results[1 - victim]
    assert (status, "ConnectionError: Another process has stopped" in said) == (1, True), said


@pytest.mark.parametrize("count", [1, 7])
def test_a_batch(cli, llava, count):
    write_lines([*requests(count), "{"])
    status, summary, _ = cli(*batch_command(llava, "--batch-size", 2))
    plain = Path("answers.jsonl").rename("plain.jsonl")
    leader, other = launch(2, command, *batch_command(llava, "--batch-size", 2))
    assert (leader[:2], other[:2]) == ((status, summary), (0, "")), (leader, other)
    assert Path("answers.jsonl").read_bytes() == plain.read_bytes()


def test_a_batch_is_killed_and_resumed_by_other_numbers_of_processes(cli, llava):
    write_lines(requests(40))
    cli(*batch_command(llava, out="plain.jsonl"))
    answers, saved = Path("answers.jsonl"), 0
    answers.touch()
    for count in (2, 1):
        with started(count, command, *batch_command(llava, "--batch-size", 1)) as processes:
            while answers.read_text().count("\n") < saved + 3 and processes[0].is_alive():
                time.sleep(0.002)
        assert processes[0].exitcode == -signal.SIGKILL
        before, saved = saved, answers.read_text().count("\n")
        assert before + 3 <= saved < 40
    result = json.loads(launch(3, command, *batch_command(llava))[0][1])
    assert (result["earlier"], result["answered"]) == (saved, 40 - saved)
    assert read_lines() == read_lines("plain.jsonl")


def with_own_dtype(*arguments):
    return command(*arguments, "--dtype", ["float32", "bfloat16"][int(os.environ["RANK"])])


def test_processes_that_differ_are_refused_with_one_line(llava):
    write_lines(requests(2))
    leader, other = launch(2, with_own_dtype, *batch_command(llava))
    assert (leader[0], other[0], other[2].count("\n")) == (2, 2, 1)
    assert "Process 1 has the dtype bfloat16, and process 0 has float32" in other[2]
    assert "Another process has stopped" in leader[2].splitlines()[-1]


def test_one_question_is_answered_once(cli, llava):
    requests(0)
    arguments = "ask", "0.png", "w20", *model_flags(llava)
    assert [result[:2] for result in launch(2, command, *arguments)] == [cli(*arguments)[:2], (0, "")]


def test_eval(cli, llava):
    write_lines([{"image": one["images"][0], "question": "?", "prompt": one["question"]} for one in requests(7)])
    arguments = "eval", "requests.jsonl", *model_flags(llava), "--keep", 0.3, "--json", "--timed"
    plain = json.loads(cli(*arguments, 0, "--work", "plain")[1])
    leader, other = launch(2, command, *arguments, 1)
    assert (leader[0], other[:2]) == (0, (0, "")), (leader, other)
    shared = json.loads(leader[1])
    assert shared["replies"] == plain["replies"]
    for name in ("right", "share", "agreement", "cache_bytes"):
        assert [one[name] for one in shared["results"]] == [one[name] for one in plain["results"]]
    assert (shared["results"][0]["timed"], len([*Path("leanvlm-work/times").iterdir()])) == (1, 1)


def test_index(cli, retriever):
    Path("shelf").mkdir()
    for number in range(5):
        page(64, 96, number % 4).save(f"shelf/{number}.png")  # the last is a copy of the first
    page(64, 64, 5).save("shelf/a.tiff", save_all=True, append_images=[page(64, 32, seed) for seed in range(6, 10)])
    Path("shelf/cut.pdf").write_bytes(b"%PDF-1.4")
    arguments = "index", "shelf", "--model", retriever, "--max-pixels", 6144, "--min-pixels", 64, "--json", "--out"
    for counts in ((9, 1), (0, 10)):
        status, out, _ = cli(*arguments, "plain", "--dtype", "float32")
        leader, other = launch(2, command, *arguments, "shared", "--dtype", "float32")
        assert (leader[:2], other[:2]) == ((status, out.replace("plain", "shared")), (0, "")), (leader, other)
        assert [json.loads(out)[name] for name in ("encoded", "unchanged")] == [*counts]
        plain, shared = map(leanvlm.PageIndex.open, ("plain", "shared"))
        assert (shared.pages, shared.vectors.tolist()) == (plain.pages, plain.vectors.tolist())


def test_each_process_of_a_machine_takes_its_own_accelerator(monkeypatch):
    current = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "set_device_index", current.append)
    devices = [str(ProcessGroup(rank, 6, rank % 3).device("auto")) for rank in range(6)]
    assert (devices, current) == (["cuda:0", "cuda:1", "cuda:0"] * 2, [0, 1, 0] * 2)
    assert [str(ProcessGroup(1, 2, 1).device(name)) for name in ("cuda", "cuda:0", "cpu")] == [
        "cuda:1",
        "cuda:0",
        "cpu",
    ]
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    assert str(ProcessGroup(1, 2, 1).device("auto")) == "cpu"
