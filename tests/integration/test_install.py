"""A wheel and a git address, each installed in a new environment outside the checkout, answer a question."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from leanvlm.cli.main import main
from tests.toolkit.requesting import model_flags
from tests.toys import SAMPLE_IMAGE, LlavaToy

ROOT = Path(__file__).parents[2]
SOURCES = ("conversions", "generation", "models", "processors", "toolkit", "utils")


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run([*map(str, command)], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def committed_copy(folder):
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "leanvlm_command.py", "leanvlm_vllm.py"):
        shutil.copy(ROOT / name, folder)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run("git", *command, folder=folder)
    return folder


def link_torch(packages):
    """Unpacking and compiling it again would take a minute. pip still fetches what it depends on."""
    torch = distribution("torch")
    for name in {file.parts[0] for file in torch.files} - {".."}:
        (packages / name).symlink_to(torch.locate_file(name))


@pytest.mark.slow
def test_a_wheel_and_a_git_address(tmp_path, capfd):
    source = committed_copy(tmp_path / "source")
    ask = ["ask", SAMPLE_IMAGE, "w20", *map(str, model_flags(LlavaToy().save(tmp_path / "model"))), "--json"]
    assert main(ask) == 0
    expected = json.loads(capfd.readouterr().out)["answer"]
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, folder=tmp_path)
    (wheel,), fetched = tmp_path.glob("leanvlm-*.whl"), None
    for name, package in {"wheel": wheel, "git": f"git+{source.as_uri()}"}.items():
        run(sys.executable, "-m", "venv", "--without-pip", name, folder=tmp_path)
        (packages,) = (tmp_path / name).glob("lib/*/site-packages")
        pip = sys.executable, "-m", "pip", "--python", tmp_path / name / "bin" / "python"
        if fetched:  # the dependencies that the wheel brought
            (packages / "dependencies.pth").write_text(str(fetched))
        else:
            link_torch(packages)
        run(*pip, "install", "--no-compile", package, folder=tmp_path)
        assert json.loads(run(tmp_path / name / "bin" / "leanvlm", *ask, folder=tmp_path))["answer"] == expected
        assert {path.name for path in packages.iterdir()} & {"leanvlm", "tests", *SOURCES} == {"leanvlm"}
        run(*pip, "uninstall", "--yes", "leanvlm", folder=tmp_path)
        fetched = packages
    shutil.rmtree(tmp_path / "wheel")
