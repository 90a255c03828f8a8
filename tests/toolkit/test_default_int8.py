"""When the commands quantize unasked."""

import json

import pytest

import leanvlm
from leanvlm.cli.main import main
from leanvlm.conversions.int8_linear import has_fbgemm
from leanvlm.hardware import pick_device
from tests.toys import SAMPLE_IMAGE, Idefics3Toy, LlavaToy

pytestmark = pytest.mark.skipif(
    not has_fbgemm() or pick_device().type != "cpu", reason="only x86 CPUs have the default"
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    leanvlm.convert(Idefics3Toy().save(folder / "stock"), folder / "converted")
    LlavaToy().save(folder / "llava")
    return folder


@pytest.fixture
def ask(models, capfd, monkeypatch):
    def run(model, *flags, has_bfloat16=False):
        monkeypatch.setattr("leanvlm.hardware._cpu_capabilities", lambda: {"avx512_bf16": has_bfloat16})
        common = "--model", models / model, "--max-new-tokens", 2, "--json"
        assert main(["ask", *map(str, (*flags, *common))]) == 0
        return json.loads(capfd.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        ("stock", "", "int8"),
        ("stock", "--method auto", "int8"),
        ("stock", "--quantize none", None),
        ("stock", "--dtype float32", None),
        ("stock", "--method none", None),
        ("stock", "--device-map cpu", None),
        ("converted", "", None),
        ("llava", "", None),
    ],
)
def test_only_auto_on_a_stock_model_with_tiles_gets_it(ask, model, flags, expected):
    assert ask(model, SAMPLE_IMAGE, "w20", *flags.split())["quantize"] == expected


def test_a_cpu_with_bfloat16_does_not(ask):
    assert ask("stock", SAMPLE_IMAGE, "w20", has_bfloat16=True)["quantize"] is None


@pytest.mark.parametrize(("begun", "expected"), [("none", None), ("int8", "int8")])
def test_an_answer_file_is_finished_as_it_was_begun(ask, tmp_path, begun, expected):
    requests, out = tmp_path / "requests.jsonl", tmp_path / "answers.jsonl"
    lines = [json.dumps({"image": str(SAMPLE_IMAGE), "question": word}) for word in ("w20", "w21")]
    requests.write_text(lines[0])
    ask("stock", "--batch", requests, "--out", out, "--quantize", begun)
    requests.write_text("\n".join(lines))
    assert ask("stock", "--batch", requests, "--out", out)["earlier"] == 1
    assert [json.loads(line)["made_from"].get("quantize") for line in out.read_text().splitlines()] == [expected] * 2
