"""A document model that is about to pass over text, with a known lead over going on."""

import pytest
from tokenizers import decoders

from leanvlm import Completion, Engine, RequestOptions
from tests.toolkit.requesting import asking
from tests.toys import TAGS, Idefics3Toy, tokenizer

LARGE, SMALL = "<loc_100><loc_100><loc_400><loc_400>", "<loc_100><loc_100><loc_150><loc_110>"
DOCTAGS = ["<doctag>", "<code>", "</code>", "<text>", "</text>", "<picture>", "</picture>", "<_python_>", LARGE, SMALL]
DOCTAGS += "<page_header>", "</page_header>", "<page_footer>"
HEADER = "<page_header>", SMALL, "w22", "</page_header>", "\n"
SAVING, STOCK = {"method": "none", "tower": {"lossless": True}}, {"method": "none"}
BY_GENERATE = {"bad_words_ids": [[21]]}


def last_token(start, closing, lead, pruning=SAVING, tags=DOCTAGS, **options):
    """What follows `start`: `closing`, or the word that the model likes less by `lead`."""
    toy, words = Idefics3Toy(), tokenizer(tags=[*tags, *TAGS])
    words.backend_tokenizer.decoder = decoders.Fuse()
    engine, ids = Engine(toy.lean(pruning), processor=toy.processor(words)), words.convert_tokens_to_ids
    steps = [*({token: 50.0} for token in start), {closing: 50.0 + lead, "w20": 50.0}]
    own = RequestOptions(len(steps), allow_repetition=True, presence_penalty=options.pop("presence_penalty", 0))
    completion = Completion(own, on_text=len)  # with a listener, `generate` too gives it each token at once

    def script(module, arguments, scores):
        scores.zero_()
        for token, score in steps[len(completion.token_ids)].items():
            scores[..., ids(token)] = score

    with engine.model.lm_head.register_forward_hook(script):
        (reply,) = engine.complete([engine.dialogue(asking(1))], [completion], **options)
    assert reply.token_ids[:-1] == ids(start)
    return words.convert_ids_to_tokens(reply.token_ids[-1])


@pytest.mark.parametrize("options", [{}, BY_GENERATE, {"repetition_penalty": 1.001}, {"presence_penalty": 0.01}])
@pytest.mark.parametrize(
    "start",
    [
        ["<code>", LARGE],
        ["<code>", LARGE, "<_python_>", "w22"],
        ["<code>", LARGE, *["w22"] * 40, "</code>", "<code>", LARGE, "w22"],
        ["<code>", LARGE, "<_python_>", *["w22"] * 29],
    ],
    ids=["empty", "one word", "after a full one", "87 characters"],
)
def test_a_large_block_with_little_text_goes_on_at_a_near_tie(start, options):
    assert last_token(start, "</code>", 0.5, **options) == "w20"


@pytest.mark.parametrize("options", [{}, BY_GENERATE])
@pytest.mark.parametrize(
    ("start", "closing", "lead"),
    [
        (["<text>", LARGE, "w22"], "</text>", 2.5),
        (["<text>", SMALL, "w22"], "</text>", 0.5),
        (["<text>", LARGE, *["w22"] * 30], "</text>", 0.5),
        (["<picture>", LARGE], "</picture>", 0.5),
        (["<text>", "w22"], "</text>", 0.5),
        (["w22"], "</text>", 0.5),
        (["<doctag>", *HEADER], "<page_footer>", 2.5),
        (["<doctag>", *HEADER, "<picture>", LARGE, "</picture>", *HEADER], "<page_footer>", 0.5),
    ],
    ids=["sure", "small", "filled", "picture", "no box", "never opened", "only a footer", "footer after a body"],
)
def test_all_else_is_as_the_model_says(start, closing, lead, options):
    assert last_token(start, closing, lead, **options) == closing


@pytest.mark.parametrize("options", [{}, BY_GENERATE])
@pytest.mark.parametrize("headers", [0, 1, 2])
def test_a_page_does_not_skip_to_its_footer_at_a_near_tie(headers, options):
    assert last_token(["<doctag>", *HEADER * headers], "<page_footer>", 0.5, **options) == "w20"


def test_the_stock_model_and_models_without_doctags_are_left_alone():
    assert last_token(["<text>", LARGE], "</text>", 0.5, STOCK) == "</text>"
    assert last_token(["<text>", LARGE], "</text>", 0.5, tags=DOCTAGS[1:]) == "</text>"
