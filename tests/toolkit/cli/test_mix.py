import json

import pytest
import torch

import leanvlm
from leanvlm.conversions.loading import load_processor
from tests.generation.plain_arrays import new_text_model, text_model, word_tokenizer
from tests.toys import SAMPLE_IMAGE

PROMPT = "w6 {w7|w8 w9~w10}"


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causal")
    text_model().save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def mix(cli, causal):
    return lambda *flags: cli("mix", "--model", causal, "--max-new-tokens", 6, *flags)


def expected(**options):
    return leanvlm.PromptArrayGenerator(text_model(), word_tokenizer())(PROMPT, max_length=6, **options)


def test_explain_needs_no_model(cli):
    status, out, _ = cli("mix", "{<image:a>~}{C|D}", "--explain", "--model", "./nowhere")
    assert (status, out) == (0, "0: '<image:a>C'\n1: 'C'\n2: '<image:a>D'\n3: 'D'\nformula: (0~1)|(2~3)\n")
    assert json.loads(cli("mix", "a&b", "--explain", "--json")[1]) == {"variants": ["a", "b"], "formula": "0&1"}


def test_a_syntax_error_keeps_its_lines(cli):
    assert cli("mix", "one\ntwo {a|b", "--model", "./nowhere") == (
        2,
        "",
        "leanvlm mix: error: This { is never closed (line 2, column 5):\n"
        "  two {a|b\n      ^\nAdd a } after it, or write \\{.\n",
    )


def test_the_continuation_is_streamed(mix):
    assert mix(PROMPT)[:2] == (0, expected()[0] + "\n")


def test_eos_is_not_streamed(cli, tmp_path):
    first = expected(output_token_ids=True)[0, 0].item()
    new_text_model(eos_token_id=first).save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    assert cli("mix", PROMPT, "--model", tmp_path)[:2] == (0, "\n")


def test_the_flags_reach_the_generator(mix):
    options = {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.4, "overlap_factor": 1}
    options |= {"plausibility": 0.2}
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    flags += ["--chat", "--think", "--max-thought-tokens", 2, "--answer-marker", "w11", "--bad-word", "w12"]
    flags += ["--seed", 3, "--sequences", 3]
    options |= {"chat_mode": True, "chat_mode_think_first": True, "chat_mode_max_thought_length": 2}
    options |= {"chat_mode_answer_marker": "w11", "bad_words": ["w12"], "num_return_sequences": 3}
    torch.manual_seed(3)
    texts = expected(do_sample=True, **options)
    assert json.loads(mix(PROMPT, *flags, "--json")[1])["texts"] == texts
    assert mix(PROMPT, *flags)[1].splitlines() == [f"{number}: {text!r}" for number, text in enumerate(texts)]


def test_images_with_their_own_budgets(cli, checkpoint):
    prompt, weak = "{<image:a>~<image:b>} w12 w13", {"method": "random", "keep": 0.1}
    generator = leanvlm.PromptArrayGenerator(leanvlm.load(checkpoint, {"method": "none"}), load_processor(checkpoint))
    images = {"a": SAMPLE_IMAGE, "b": leanvlm.PrunedImage(SAMPLE_IMAGE, weak)}
    flags = ["--image", f"a={SAMPLE_IMAGE}", "--image", f"b={SAMPLE_IMAGE}", "--image-pruning", f"b={json.dumps(weak)}"]
    flags += ["--model", checkpoint, "--method", "none", "--dtype", "float32", "--max-new-tokens", 3]
    assert cli("mix", prompt, "--chat", *flags)[:2] == (
        0,
        generator(prompt, True, images=images, max_length=3)[0] + "\n",
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["<image:a>"], "--image NAME=FILE"),
        (["{a|b}" * 7], "raise --max-variants"),
        (["{{a}}", "--max-depth", 1], "raise --max-depth"),
        (["w6 " * 64], "the model reads 64"),
        (["w6", "--image", "photo.jpg"], "NAME=FILE"),
        (["w6", "--image", "a=x", "--image", "a=y"], "twice"),
        (["<image:a>", "--image", "a=missing.png"], "missing.png"),
        (["<image:a>", "--image", f"a={SAMPLE_IMAGE}"], "neither show images nor prune"),
        (["w6", "--keep", 0.5], "neither show images nor prune"),
        (["w6", "--image-pruning", "a={}"], "is no image"),
        (["<image:a>", "--image", f"a={SAMPLE_IMAGE}", "--max-image-pixels", 100], "--max-image-pixels"),
        (["w6 <{s|b}>", "--chat"], "The prompt contains <s>, one of the model's special tokens"),
        (["w6", "--think"], "needs --chat"),
        (["w6", "--top-p", 2], "top_p"),
        (["w6", "--plausibility", 2], "from 0 to 1"),
        (["w6", "--model", "./nowhere"], "no folder"),
    ],
)
def test_mistakes_exit_2(mix, flags, message):
    status, out, err = mix(*flags)
    assert (status, out) == (2, "")
    assert message in err


def test_a_folder_without_a_tokenizer_or_a_causal_model(cli, tmp_path):
    text_model().save_pretrained(tmp_path)
    assert "tokenizer" in cli("mix", "w6", "--model", tmp_path)[2]
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    assert "Give a causal language model" in cli("mix", "w6", "--model", tmp_path)[2]
