"""The resident memory of `leanvlm ask --batch` over 500 requests, seen from outside. Flags go to that command."""

import json
import subprocess
import sys
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from time import sleep

import psutil
from PIL import Image, ImageDraw

from leanvlm.runtime.hardware import describe, pick_device

REQUESTS, STRETCH, POLL_SECONDS = 500, 100, 0.05


def write_requests(folder: Path) -> Path:
    """Each has an image of its own. All are of about one size, since a batch starts with its smallest."""
    random, lines = Random(0), []
    for number in range(REQUESTS):
        image = Image.new("RGB", (random.randint(620, 660), random.randint(460, 500)), "white")
        place = random.randint(0, 300), random.randint(0, 400)
        ImageDraw.Draw(image).text(place, f"Total: {random.randint(1, 9999)}", "black", font_size=48)
        image.save(folder / f"{number}.png")
        lines.append(json.dumps({"image": f"{number}.png", "question": f"What is the total of bill {number:03}?"}))
    (folder / "requests.jsonl").write_text("\n".join(lines))
    return folder / "requests.jsonl"


def watch(requests: Path, flags: list[str]) -> list[list[int]]:
    """Samples of the resident bytes for each stretch of answers, from the first answer to the last."""
    answers, samples = requests.with_name("answers.jsonl"), [list[int]() for _ in range(REQUESTS // STRETCH)]
    answers.touch()
    command = [sys.executable, "-m", "leanvlm", "ask", "--batch", str(requests), "--out", str(answers), *flags]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            if 0 < (done := answers.read_bytes().count(b"\n")) < REQUESTS:
                samples[done // STRETCH].append(psutil.Process(process.pid).memory_info().rss)
            sleep(POLL_SECONDS)
    if process.returncode:
        raise SystemExit(process.returncode)
    return samples


def main() -> None:
    with TemporaryDirectory() as folder:
        samples = watch(write_requests(Path(folder)), sys.argv[1:])
    print(describe(pick_device()))
    for start, own in zip(range(0, REQUESTS, STRETCH), samples, strict=True):
        figures = f"median {median(own) / 1e6:.0f} MB, peak {max(own) / 1e6:.0f} MB"
        print(f"Requests {start + 1} to {start + STRETCH}: {figures}")


if __name__ == "__main__":
    main()
