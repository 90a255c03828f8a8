"""Many requests to a server with a toy model, a tenth of them bad or abandoned. It needs Linux, for the memory.

It exits 1 unless every good request gets what the engine gives it alone, every bad one gets its status, no work is
left over, and the server's memory is flat.
"""

import json
import socket
import sys
from argparse import ArgumentParser
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from time import monotonic, sleep

import httpx
from local_servers import CHAT, image_question, local_server
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from toy_checkpoint import save_toy

from leanvlm import Engine
from leanvlm.cli.options import positive_integer
from leanvlm.storage.files import Json

BODY_BYTES, CACHE_BYTES = 1 << 20, 1 << 20  # the cache is full early, so that later growth is a leak
ROUNDS, MOST_GROWTH = 10, 0.02  # of the memory, from the end of the second round
SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
OPTIONS: list[Json] = [{}, {}, {"temperature": 1}, {"stop": "e"}, {"schema": SCHEMA}, {"pruning": {"method": "none"}}]
BAD: list[tuple[int, Json]] = [
    (400, {"temperature": "hot"}),
    (400, {"messages": image_question(b"no image", "png", "What?")}),
    (400, {"messages": [{"role": "user", "content": [{"type": "image", "path": "photo.jpg"}]}]}),
    (404, {"model": "another"}),
    (413, {"user": "a" * BODY_BYTES}),
]


def good_request(number: int) -> Json:
    """Every fourth repeats one of a few images. All others have their own, of 48 KiB."""
    random, colours = Random(number), Random(number if number % 4 else number % 16).randbytes(3 * 2 * 2)
    Image.frombytes("RGB", (2, 2), colours).resize((128, 128)).save(file := BytesIO(), "PNG", compress_level=0)
    messages = image_question(file.getvalue(), "png", f"What is {'very ' * random.randrange(5)}odd in {number}?")
    return {"messages": messages, "max_tokens": random.randint(3, 8), "seed": number} | random.choice(OPTIONS)


def answer_text(client: httpx.Client, number: int) -> str | None:
    """None unless it is answered whole. Half are streamed."""
    reply = client.post(CHAT, json=good_request(number) | {"stream": number % 2 == 1})
    if not reply.is_success:
        return None
    if number % 2 == 0:
        return reply.json()["choices"][0]["message"]["content"]
    *events, last = (line.removeprefix("data: ") for line in reply.text.split("\n\n") if line)
    pieces = (json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)
    return "".join(pieces) if last == "[DONE]" else None


def abandon(client: httpx.Client, number: int) -> None:
    """Hang up on a long answer: within the body, just after it, or after the stream's first bytes."""
    moment = number // 20 % 3
    body = json.dumps(good_request(number) | {"max_tokens": 1000, "stream": moment == 2}).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection((client.base_url.host, client.base_url.port)) as caller:
        caller.sendall(head.encode() + (body[: len(body) // 2] if moment == 0 else body))
        if moment == 2:
            caller.recv(1)


def send(client: httpx.Client, answers: dict[int, str | None], number: int) -> str:
    """Returns what kind of request it was."""
    if number % 20 == 9:
        abandon(client, number)
        return "abandoned"
    if number % 20 == 19:
        status, fields = BAD[number // 20 % len(BAD)]
        is_refused = client.post(CHAT, json=good_request(number) | fields).status_code == status
        return "bad, and refused" if is_refused else "FAILED: bad, with another status"
    answers[number] = answer_text(client, number)
    return "good"


def metrics_of(client: httpx.Client) -> dict[str, float]:
    """Those without labels, once the server is idle or has had a minute for that."""
    deadline = monotonic() + 60
    while True:
        families = text_string_to_metric_families(client.get("/metrics").text)
        values = {one.name: one.value for family in families for one in family.samples if not one.labels}
        if not values["leanvlm_requests_accepted"] or monotonic() > deadline:
            return values
        sleep(0.05)


def soak(folder: Path, requests: int, callers: int) -> Counter[str]:
    flags = ["--dtype", "float32", "--device", "cpu", "--batch-size", "8"]
    flags += ["--max-body-bytes", str(BODY_BYTES), "--cache-bytes", str(CACHE_BYTES)]
    counts, answers, memory = Counter[str](), dict[int, str | None](), []
    print("| Requests | Resident memory, MiB | Open files | Mean batch |\n|---|---|---|---|")
    command = [sys.executable, "-m", "leanvlm", "serve", "--model", str(folder), *flags]
    with local_server(command) as client, ThreadPoolExecutor(callers) as pool:
        for turn in range(ROUNDS):
            numbers = range(turn * requests // ROUNDS, (turn + 1) * requests // ROUNDS)
            counts.update(pool.map(partial(send, client, answers), numbers))
            now = metrics_of(client)
            memory.append(now["process_resident_memory_bytes"] / 2**20)
            batch = now["leanvlm_batch_size_sum"] / now["leanvlm_batch_size_count"]
            print(f"| {numbers.stop} | {memory[-1]:.1f} | {now['process_open_fds']:.0f} | {batch:.1f} |", flush=True)
            counts["FAILED: places never freed"] = int(now["leanvlm_requests_accepted"])
    counts["FAILED: the memory grew"] = int(max(memory[1:]) > memory[1] * (1 + MOST_GROWTH))
    engine = Engine(folder, device="cpu", dtype="float32", cache_bytes=0)
    for number, text in answers.items():
        is_right = text == engine.answer(good_request(number)).text
        counts["good, and answered as alone" if is_right else "FAILED: good, but not answered as alone"] += 1
    counts["different answers"] = len({*answers.values()})
    return +counts


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=positive_integer, default=2000, help="default: %(default)s")
    parser.add_argument("--callers", type=positive_integer, default=16, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.requests < ROUNDS:
        parser.error(f"Give at least {ROUNDS} --requests.")
    with TemporaryDirectory() as folder:
        counts = soak(save_toy(Path(folder)), arguments.requests, arguments.callers)
    print("", *(f"{kind}: {count}" for kind, count in counts.items()), sep="\n")
    sys.exit(any(kind.startswith("FAILED") for kind in counts))


if __name__ == "__main__":
    main()
