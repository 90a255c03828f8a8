"""The command parses its flags without torch, while a program that imports the package gets all of it."""

import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from leanvlm import defaults
from leanvlm.cli.main import FLAGS, build_parser
from leanvlm.cli.running import COMMANDS
from leanvlm.evaluation.shapes import SHAPES
from leanvlm.models.kernels.int8 import QUANTIZATIONS
from leanvlm.models.pruning.methods import METHODS
from leanvlm.models.vision.feature_cache import CACHE_BYTES
from leanvlm.processors.media.input_limits import DEFAULT_LIMITS
from leanvlm.processors.media.video_reading import FRAMES
from tests.toolkit.launching import environment_with

pytestmark = pytest.mark.usefixtures("here")
SCRIPT = [Path(sys.executable).with_name("leanvlm")]
TOO_OLD = "and 2.5.1 is installed. Run: pip install 'torch>=2.6'\n"


def run(command, at_exit="open('modules', 'w').write(' '.join(sys.modules))"):
    Path("sitecustomize.py").write_text(f"import atexit, sys\natexit.register(lambda: {at_exit})")
    return subprocess.run(command, env=environment_with(Path.cwd()), capture_output=True, text=True)


@pytest.fixture
def old_torch(here):
    """Stand-ins, so that importing the library fails at once."""
    (here / "torch.py").write_text("__version__ = '2.5.1'")
    (here / "transformers.py").write_text("__version__ = '5.27.1'")


@pytest.mark.parametrize(
    ("command", "status", "start"),
    [
        ([*SCRIPT, "--help"], 0, "usage: leanvlm"),
        ([*SCRIPT, "--version"], 0, "0."),
        *[([*SCRIPT, name, "--help"], 0, f"usage: leanvlm {name}") for name in FLAGS],
        ([*SCRIPT, "aks"], 2, "leanvlm: error: argument command: invalid choice"),
        ([*SCRIPT, "bench", "--shape", "round"], 2, "leanvlm bench: error: argument --shape: invalid choice"),
        ([*SCRIPT, "ask", "--max-memory", "0=1GB", "--kep"], 2, "leanvlm: error: unrecognized arguments: --kep"),
        ([*SCRIPT, "ask", "--device-map", "absent.json"], 2, "leanvlm ask: error: argument --device-map: Cannot read"),
    ],
)
def test_help_and_usage_errors_import_no_torch(command, status, start):
    done = run(command)
    assert (done.returncode, (done.stderr if status else done.stdout)[: len(start)]) == (status, start)
    assert {"leanvlm", "torch", "transformers"} & {*Path("modules").read_text().split()} == {"leanvlm"}


@pytest.mark.usefixtures("old_torch")
def test_an_unsupported_version_exits_2_with_one_line():
    done = run([*SCRIPT, "ask", "photo.jpg", "What is this?"])
    assert (done.returncode, done.stderr.count("\n"), done.stderr.endswith(TOO_OLD)) == (2, 1, True)


def test_help_shows_what_the_library_has():
    assert (tuple(METHODS), tuple(SHAPES), FRAMES) == (defaults.METHOD_NAMES, defaults.SHAPE_NAMES, defaults.FRAMES)
    assert CACHE_BYTES == defaults.CACHE_BYTES
    assert asdict(DEFAULT_LIMITS) == defaults.LIMITS | {"prompt_tokens": None}
    assert (list(FLAGS), QUANTIZATIONS) == (list(COMMANDS), defaults.QUANTIZATIONS)


def test_quantize_and_draft_are_parsed():
    given = build_parser().parse_args(["ask", "--quantize", "int8", "--draft", "page.txt"])
    plain = build_parser().parse_args(["ask"])
    assert (given.quantize, given.draft, plain.quantize, plain.draft) == ("int8", Path("page.txt"), None, None)
