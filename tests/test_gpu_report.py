import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow(cases=0)
def test_a_dry_run_on_the_cpu_without_a_network(tmp_path):
    command = ["make", "gpu-report", f"REPORT_PYTHON={sys.executable}", f"REPORT={tmp_path}", "REPORT_FLAGS=--dry-run"]
    result = subprocess.run([*command, f"SITE={tmp_path / 'site'}"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "report.md").read_text()
    assert "tests/test_gpu.py: " in report and "tests/models/test_two_devices.py: " in report
    for row in ("Time to first token", "Decoding, tokens/s", "Peak memory"):
        assert report.count(row) == 2
    assert "| stock, prefill compiled " in report and report.count("| pruned, compiled ") == 3
    profiles = json.loads((tmp_path / "smolvlm-tiny-batch-1.json").read_text())["results"]
    auto, stock = (profiles[f"profile of {name}"]["cache_bytes"] for name in ("auto", "stock"))
    assert auto == stock > 0  # merging in the encoder leaves the language model all its tokens
