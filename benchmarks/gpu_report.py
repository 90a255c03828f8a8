"""Test leanvlm on a GPU, then time the stock model beside pruned ones. It needs no network: the weights are random.

Each result is added to report.md as it comes. A run has a limit on its time. Run it again on the same folder for the
steps that it did not finish.
"""

import subprocess
import sys
from argparse import ArgumentParser
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from time import monotonic

ROOT = Path(__file__).parents[1]
SECONDS, TEST_SECONDS = 570, 170  # the most for the whole report, and for its tests
TESTS = ["tests/test_gpu.py", "tests/models/test_two_devices.py", "-m", "gpu and not compiles", "--grid", "values"]
COMPILING_TESTS = ["tests/test_gpu.py", "-m", "compiles", "--grid", "values"]


LLAVA, SMOLVLM = ("--retained-tokens", "192", "64"), ("--method", "auto")
TIMINGS = [("llava-1.5-7b", LLAVA, (1, 32)), ("smolvlm-256m", SMOLVLM, (1, 8))]  # shape, flags and batch sizes
DRY_TIMINGS = [("llava-1.5-tiny", LLAVA, (2,)), ("smolvlm-tiny", SMOLVLM, (1,))]
COMPILED, DRY_COMPILED = ["llava-1.5-7b", "smolvlm-256m"], ["llava-1.5-tiny"]  # the first one is also served


class Report:
    def __init__(self, folder: Path, seconds: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.deadline = folder.resolve(), monotonic() + seconds
        self.failed: list[str] = []
        (folder / "report.md").write_text("", encoding="utf-8")

    def add(self, text: str) -> None:
        print(text, end="\n\n", flush=True)
        with (self.folder / "report.md").open("a", encoding="utf-8") as file:
            file.write(f"{text}\n\n")

    def run(self, name: str, arguments: list[str], seconds: float = SECONDS) -> None:
        """Each step has a process of its own, so that a crash or a hang costs only that step."""
        start, paths = monotonic(), [self.folder / f"{name}.{kind}" for kind in ("txt", "log")]
        if (section := self.folder / f"{name}.md").exists():
            self.add(section.read_text(encoding="utf-8"))
            return
        with paths[0].open("w") as out, paths[1].open("w") as log:
            try:
                command, limit = [sys.executable, "-u", *arguments], min(seconds, self.deadline - start)
                status = subprocess.run(command, cwd=ROOT, stdout=out, stderr=log, timeout=limit).returncode
                outcome = f"failed with status {status}" if status else "done"
            except subprocess.TimeoutExpired:
                outcome = "ran out of time"
        result, errors = (path.read_text(encoding="utf-8", errors="replace").splitlines() for path in paths)
        if outcome != "done":
            self.failed.append(name)
            result += errors[-15:]
        text = f"## {name}: {outcome} after {monotonic() - start:.0f} s\n\n```\n" + "\n".join([*result[-40:], "```"])
        self.add(text)
        if outcome == "done":
            section.write_text(text, encoding="utf-8")


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(f"gpu-report/{datetime.now():%Y-%m-%d-%H%M%S}"))
    parser.add_argument("--dry-run", action="store_true", help="on the CPU: list the tests, and time tiny shapes")
    arguments = parser.parse_args()
    dry, cuda_probe = arguments.dry_run, [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if not dry and subprocess.run(cuda_probe).returncode:
        parser.exit(2, f"{sys.executable} has no torch that finds a CUDA device. To try the report, add --dry-run.\n")
    report = Report(arguments.folder, SECONDS)
    versions = ", ".join(f"{name} {version(name)}" for name in ("leanvlm", "torch", "transformers", "accelerate"))
    report.add(f"# GPU report{': a dry run on the CPU' * dry}\n\nPython {python_version()}, {versions}")
    pytest = ["-m", "pytest", "-q", "--tb=short", *["--collect-only", "-q"] * dry]
    backend = ["--backend", "eager"] * dry
    report.run("tests", [*pytest, *TESTS], TEST_SECONDS)
    sizes = ["--device", "cpu", "--rounds", "1", "--new-tokens", "2"] if dry else ["--device", "cuda", "--rounds", "3"]
    for shape, flags, batches in DRY_TIMINGS if dry else TIMINGS:
        for batch in batches:
            name = f"{shape}-batch-{batch}"
            journal = ["--journal", str(report.folder / f"{name}.json")]
            report.run(
                name, ["-m", "leanvlm", "bench", "--shape", shape, "--batch", str(batch), *flags, *sizes, *journal]
            )
    for shape in (compiled := DRY_COMPILED if dry else COMPILED):
        report.run(f"{shape}-compiled", ["benchmarks/compiled_requests.py", shape, *sizes, *backend])
    callers = ["--callers", "1", "2"] * dry
    report.run("server", ["benchmarks/shape_server.py", compiled[0], *sizes, *backend, *callers])
    report.run("compiling-tests", [*pytest, *COMPILING_TESTS])
    report.add(f"Not done: {', '.join(report.failed)}." if report.failed else "All steps are done.")
    print(report.folder / "report.md")
    return bool(report.failed)


if __name__ == "__main__":
    sys.exit(main())
