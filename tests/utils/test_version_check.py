"""The installed libraries pose as other versions."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoProcessor, dynamic_module_utils

import leanvlm
from leanvlm.utils import version_check
from tests.toys import LlavaToy


def pose(monkeypatch, torch_version, transformers_version):
    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(sys.modules[transformers.__name__], "__version__", transformers_version)


@pytest.mark.parametrize(
    ("versions", "line"),
    [
        (("2.5.1+cu121", "5.27.1"), "'torch>=2.6'"),
        (("2.10.0a0+git1", "4.57.6"), "'transformers>=5.25,<6'"),
        (("1.13.1", "5.5.4"), "'transformers>=5.25,<6' 'torch>=2.6'"),
        (("2.6.0", "6.0.0.dev0"), "'transformers>=5.25,<6'"),
    ],
)
def test_the_line_to_run(monkeypatch, versions, line):
    pose(monkeypatch, *versions)
    with pytest.raises(ImportError, match=f"is installed. Run: pip install {line}$"):
        runpy.run_path(version_check.__file__)


def test_importing_leanvlm_checks_before_it_needs_anything(tmp_path):
    for name, version in (("torch", "2.5.1"), ("transformers", "4.57.6")):
        (tmp_path / f"{name}.py").write_text(f"__version__ = {version!r}")
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {os.fspath(tmp_path)!r}); import leanvlm"]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    assert said.endswith("Run: pip install 'transformers>=5.25,<6' 'torch>=2.6'\n")


def test_a_stock_processor_checks_too_and_stays_the_stock_class(tmp_path, monkeypatch):
    out = leanvlm.convert(LlavaToy().save(tmp_path / "stock"), tmp_path / "posing")
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    with monkeypatch.context() as patch:
        pose(patch, torch.__version__, "4.57.6")
        with pytest.raises(ImportError, match=r"4\.57\.6 is installed. Run: pip install"):
            AutoProcessor.from_pretrained(out, trust_remote_code=True)
    for options in ({"trust_remote_code": True}, {}):
        processor = AutoProcessor.from_pretrained(out, **options)
        assert type(processor) is transformers.LlavaProcessor
        assert processor.to_dict() == AutoProcessor.from_pretrained(tmp_path / "stock").to_dict()
