"""How long `--help`, a usage error and `import leanvlm` take, each in a new process."""

import os
import subprocess
import sys
from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from statistics import median

from interleaving import interleaved, ratio

STOCK, OURS = "from transformers import Idefics3ForConditionalGeneration", "import leanvlm"
SCRIPT = str(Path(sys.executable).with_name("leanvlm"))
COMMANDS = {  # with the exit status that each must have
    "leanvlm --help": ([SCRIPT, "--help"], 0),
    "leanvlm ask --help": ([SCRIPT, "ask", "--help"], 0),
    "leanvlm ask --mistyped": ([SCRIPT, "ask", "--mistyped"], 2),
    STOCK: ([sys.executable, "-c", STOCK], 0),
    OURS: ([sys.executable, "-c", OURS], 0),
}


def children_seconds() -> float:
    usage = getrusage(RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(command: list[str], status: int, cpu_times: list[float]) -> None:
    start = children_seconds()
    done = subprocess.run(command, capture_output=True, text=True)
    cpu_times.append(children_seconds() - start)
    if done.returncode != status:
        raise SystemExit(f"{command} exited {done.returncode}:\n{done.stderr}")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    rounds = parser.parse_args().rounds
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the warm-up compiles our modules, as pip did the libraries'
    cpu: dict[str, list[float]] = {name: [] for name in COMMANDS}
    calls = [partial(run, command, status, cpu[name]) for name, (command, status) in COMMANDS.items()]
    wall = dict(zip(COMMANDS, interleaved(*calls, rounds=rounds), strict=True))
    cpu = {name: times[-rounds:] for name, times in cpu.items()}  # without the warm-up
    print("| | Wall time, s | CPU time, s |\n|---|---|---|")
    for name in COMMANDS:
        print(f"| `{name}` | {median(wall[name]):.2f} | {median(cpu[name]):.2f} |")
    print("| Ratio of the two imports |", *(f"{ratio(times[OURS], times[STOCK], 2)} |" for times in (wall, cpu)))


if __name__ == "__main__":
    main()
