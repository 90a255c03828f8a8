import json

import pytest
from PIL import Image

from leanvlm.conversions.loading import load_processor
from tests.toy_families import only_on
from tests.toys import SAMPLE_IMAGE, answer_text

QUESTION = "w20 w21 w22"


@pytest.fixture
def ask(cli, checkpoint):
    def run(*options, images=(SAMPLE_IMAGE,), question=QUESTION):
        return cli(
            "ask", *images, question, "--model", checkpoint, "--max-new-tokens", 6, "--dtype", "float32", *options
        )

    return run


@pytest.mark.parametrize("count", [1, 2])
def test_ask_without_pruning_gives_the_stock_answer(ask, toy, checkpoint, count):
    processor, images = load_processor(checkpoint), [Image.open(SAMPLE_IMAGE).convert("RGB")] * count
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": QUESTION}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    expected = answer_text(processor, toy.stock().generate(**inputs, max_new_tokens=6)[0, -6:])
    status, out, err = ask("--method", "none", images=[SAMPLE_IMAGE] * count)
    assert (status, out) == (0, expected + "\n")
    assert "100% on average" in err


def test_ask_streams_what_json_reports(ask):
    result, (_, streamed, err) = json.loads(ask("--keep", 0.5, "--json")[1]), ask("--keep", 0.5)
    assert streamed == result["answer"] + "\n"
    assert 0.47 < result["keep"] <= 0.5
    assert (result["new_tokens"], result["dtype"]) == (6, "float32")
    assert f"{result['tokens_kept']} of {result['visual_tokens']} visual tokens kept" in err
    assert "first token after" in err


@pytest.mark.parametrize("question", ["図" * 100, "w20 " * 100], ids=["many bytes", "many characters"])
@only_on("llava", "idefics3")
def test_a_question_may_be_longer_than_a_file_name(ask, question):
    status, _, err = ask(question=question)
    assert status == 0, err


def test_auto_is_the_default_and_a_bare_budget_means_sparsevlm(ask):
    methods = [json.loads(ask("--json", *flags)[1])["pruning"]["method"] for flags in ([], ["--keep", 0.5])]
    assert methods == ["auto", "sparsevlm"]


@only_on("llava", "idefics3")
def test_a_repository_without_the_newer_fields_keeps_its_settings(cli, ask, checkpoint, tmp_path):
    cli("convert", checkpoint, tmp_path / "old", "--keep", 0.6)
    config = json.loads((tmp_path / "old" / "config.json").read_text())
    whole = dict(config["pruning"])
    del config["pruning"]["tower"], config["pruning"]["debias"]
    (tmp_path / "old" / "config.json").write_text(json.dumps(config))
    assert json.loads(ask("--model", tmp_path / "old", "--json")[1])["pruning"] == whole


@only_on("llava", "idefics3")
def test_flags_change_a_converted_models_settings(cli, ask, checkpoint, tmp_path):
    out = tmp_path / "out"
    assert cli("convert", checkpoint, out, "--keep", 0.6, "--pruning-loc", "1,3")[:2] == (0, f"{out}\n")

    def settings(*flags):
        pruning = json.loads(ask("--model", out, "--json", *flags)[1])["pruning"]
        return pruning["keep"], pruning.get("retained_tokens"), pruning.get("pruning_loc")

    assert settings() == settings("--method", "sparsevlm") == (0.6, None, [1, 3])
    assert settings("--retained-tokens", 300) == (None, 300, [1, 3])
    assert settings("--method", "none") == (None, None, None)
    assert cli("convert", checkpoint, out)[0] == 2
    assert json.loads(cli("convert", checkpoint, out, "--force", "--method", "none", "--json")[1])["out"] == str(out)
    assert settings("--keep", 0.5) == (0.5, None, None)


@pytest.mark.parametrize(
    ("options", "inputs", "reason"),
    [
        ([], {"images": ["absent.png"]}, "no image file absent.png"),
        ([], {"images": [__file__]}, "is not an image"),
        ([], {"images": []}, "required: QUESTION"),
        ([], {"question": SAMPLE_IMAGE}, "Add a question"),
        ([], {"question": " "}, "question is empty"),
        ([], {"question": "w20 <|image_pad|> (<image>./</image>)"}, "mark for an image"),
        ([], {"question": "w20 " * 2**18}, "the model reads"),
        (["--keep", "33"], {}, "keep must be a share"),
        (["--keep", "0.01"], {}, "out of reach"),
        (["--keep", "half"], {}, "--keep"),
        (["--keep", "0.5", "--retained-tokens", "64"], {}, "not allowed with"),
        (["--pruning-loc", "2,99"], {}, "layers are 0 to 7"),
        (["--pruning-loc", "2;6"], {}, "with commas"),
        (["--method", "sparse"], {}, "Did you mean 'sparsevlm'"),
        (["--method", "none", "--keep", "0.5"], {}, "keeps every token"),
        (["--model", "./absent"], {}, "no folder"),
        (["--device", "cuda:99"], {}, "no device 'cuda:99'"),
        (["--max-new-tokens", "0"], {}, "from 1 up"),
    ],
)
def test_a_mistake_exits_2_with_one_line(ask, options, inputs, reason):
    status, out, err = ask(*options, **inputs)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert reason in err


def test_an_unsupported_family_lists_the_supported_ones(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "paligemma"}')
    for command in (["convert", tmp_path, tmp_path / "out"], ["bench", "--model", tmp_path]):
        status, _, err = cli(*command)
        assert status == 2
        assert "Supported families: llava (LLaVA-1.5), idefics3" in err


@only_on("llava_next", "idefics3")
def test_auto_without_evidence_says_how_to_get_more(cli, checkpoint, toy, with_evidence):
    status, _, err = cli("ask", SAMPLE_IMAGE, "w20", "--model", checkpoint, "--max-new-tokens", 1)
    assert (status, "run leanvlm tune" in err) == (0, toy.family == "llava_next")


def test_a_fault_of_ours_is_not_taken_for_the_users_mistake(cli, llava, passes):
    passes.on_pass = lambda *_: int("a bug")
    with pytest.raises(ValueError, match="a bug"):
        cli("ask", SAMPLE_IMAGE, "w20", "--model", llava)
