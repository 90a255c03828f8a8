"""Prompt arrays on the real GPT-2, SmolLM2-135M-Instruct and SmolVLM-256M-Instruct, through their manual page."""

import io
import re
import shlex
from contextlib import chdir, redirect_stdout
from pathlib import Path

import pytest

import leanvlm
from leanvlm.cli.main import main
from leanvlm.generation.sampling import banned_ids
from leanvlm.processors.chat_inputs import chat_inputs
from tests.generation.oracles import Case, Oracles
from tests.toy_families import TOYS

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def blocks(language):
    return "".join(
        re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/systems/prompt-arrays.md").read_text(), re.DOTALL)
    )


@pytest.fixture(scope="module")
def page():
    """The names that the page's code defines, and what it prints."""
    names = {}
    with chdir(ROOT), redirect_stdout(io.StringIO()) as out:
        exec(blocks("python"), names)
    return names | {"printed": out.getvalue()}


def test_the_manual_shows_real_outputs(page):
    assert page["printed"].splitlines() == re.findall(r"^print.*  # (.*)", blocks("python"), re.MULTILINE)


def test_the_manuals_commands(capfd, tmp_path):
    explain, text, image = (shlex.split(line)[1:] for line in blocks("sh").splitlines())
    assert (main(explain), main(text)) == (0, 0)
    assert capfd.readouterr().out.endswith("formula: (0|1)~(2|3)\n fox.\n")
    with chdir(ROOT):
        assert main([*image, "--model", str(TOYS["idefics3"]().save(tmp_path)), "--max-new-tokens", "2"]) == 0


class TestGPT2(Oracles):
    draws = 200

    @pytest.fixture
    def case(self, page):
        return Case(page["gpt2"], "The tale of the", "Quarterly earnings report for shareholders in the")


def test_bad_words_are_banned_in_four_forms(page):
    gpt2 = page["gpt2"]
    forms = [gpt2.tokenizer.decode(ids) for ids in banned_ids(gpt2.tokenizer, 50257, ["hot dog"], None)]
    assert sorted(forms) == [" Hot Dog", " hot dog", "Hot Dog", "hot dog"]
    assert "dog" not in gpt2("My favourite animal is the", max_length=1, bad_words=["dog"])[0].lower()


def test_spacing_is_left_alone(page):
    assert page["gpt2"]("a , b , c , d , e", max_length=2) == [" , f"]


def test_chats_have_the_ids_that_their_templates_give(page):
    smollm2, smolvlm, house = page["smollm2"], page["smolvlm"], page["house"]
    chat = [{"role": "user", "content": "Hello"}]
    expected = smollm2.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert list(smollm2.rows(leanvlm.expand("Hello"), chat_mode=True)[0].ids) == expected
    (row,) = smolvlm.rows(leanvlm.expand("<image:a>Hello", ["a"]), chat_mode=True, images={"a": house})
    assert list(row.ids) == chat_inputs(smolvlm.processor, [([house], "Hello")])["input_ids"][0].tolist()
