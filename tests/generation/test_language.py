import pickle
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from leanvlm import PromptError, escape, expand

FRAGMENTS = [*"|^&/~{}\\ ab\n[],<>", "<image:", "<image:a>", r"\[0.5]", r"\[2,1]", "é漢"]
PROMPTS = st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join) | st.text(max_size=20)


@pytest.mark.parametrize(
    ("prompt", "texts", "formula"),
    [
        ("a {red|grey} fox", ["a red fox", "a grey fox"], "0|1"),
        ("a red|grey fox", ["a red", "grey fox"], "0|1"),
        ("fox{~ at night}.", ["fox.", "fox at night."], "0~1"),
        ("A~", ["A", ""], "0~1"),
        ("A|B&C", [*"ABC"], "0|(1&2)"),
        ("A&B~C", [*"ABC"], "0&(1~2)"),
        ("A&B/C", [*"ABC"], "(0&1)/2"),
        ("A|B^C", [*"ABC"], "(0|1)^2"),
        ("{A|B}{C~D}", ["AC", "BC", "AD", "BD"], "(0|1)~(2|3)"),
        ("{A~B}{C|D}", ["AC", "BC", "AD", "BD"], "(0~1)|(2~3)"),
        ("x{A|B{C&D}}y", ["xAy", "xBCy", "xBDy"], "0|(1&2)"),
        (r"R\&D {1\/2|a\\b}", ["R&D 1/2", r"R&D a\b"], "0|1"),
        ("http://x.y/z", ["http:", "", "x.y", "z"], "((0/1)/2)/3"),
        ("", [""], "0"),
        ("A|A", ["A", "A"], "0|1"),
        ("{a|b}{}{c&d}{e~}", ["ace", "bce", "ade", "bde", "ac", "bc", "ad", "bd"], "((0|1)&(2|3))~((4|5)&(6|7))"),
        (r"A~\[0.5]B&\[2, .5]C|[3]", ["A", "B", "C", "[3]"], "((0~[0.5]1)&[2,0.5]2)|3"),
        ("<image:a><image:", ["<image:a><image:"], "0"),
    ],
)
def test_parses(prompt, texts, formula):
    array = expand(prompt)
    assert (array.texts, array.formula) == (texts, formula)


def test_placeholders_are_text_only_without_images_or_after_escape():
    def kinds(array):
        return [isinstance(piece, str) for piece in array.variants[0]]

    assert kinds(expand("x<image:a>y", ["a"])) == [True, False, True]
    assert kinds(expand("x<image:a>y")) == kinds(expand(escape("x<image:a>y"), ["a"])) == [True]


@pytest.mark.parametrize(
    ("prompt", "line", "column", "remedy"),
    [
        ("a {b {c} d", 1, 3, "Add a }"),
        ("one\ntwo} three\nfour", 2, 4, r"write \}"),
        (r"a\n", 1, 2, r"Write \\"),
        ("a\\", 1, 2, r"Write \\"),
        (r"a~ \[1]b", 1, 4, "right after their operator"),
        (r"a~\[1,2]b", 1, 3, "one number"),
        (r"a&\[-1]b", 1, 3, "from 0 to 1000"),
        (r"a|\[nan]b", 1, 3, "one or two numbers"),
        (r"a|\[0,0]b", 1, 3, "Raise one"),
        (r"a^\[2]b", 1, 3, "Leave them out"),
        ("see <image:b>", 1, 5, "bound name: a."),
        ("<image:{a|b}>", 1, 1, "<image:NAME> whole"),
        ("{" * 33 + "}" * 33, 1, 33, "max_depth"),
        ("a|" * 64, 1, 128, "max_variants"),
    ],
)
def test_errors_show_the_line_a_caret_and_the_remedy(prompt, line, column, remedy):
    with pytest.raises(PromptError) as caught:
        expand(prompt, ["a"])
    head, shown, caret, advice = str(pickle.loads(pickle.dumps(caught.value))).split("\n")
    assert f"line {line}, column {column}" in head
    assert remedy in advice
    assert prompt.split("\n")[line - 1][column - 1 :].startswith(shown[caret.index("^") :].removesuffix("..."))
    assert shown[caret.index("^")] == prompt.split("\n")[line - 1][column - 1]


def test_the_caret_allows_for_wide_characters_and_tabs():
    with pytest.raises(PromptError, match=re.escape("\n  漢 }\n     ^\n")):
        expand("漢\t}")


def test_limits_are_exact_and_adjustable():
    assert len(expand("{a|b}" * 6).variants) == 64
    with pytest.raises(PromptError, match="has 128 variants, and the limit is 64"):
        expand("{a|b}" * 7)
    assert len(expand("{a|b}" * 7, max_variants=128).variants) == 128
    assert expand("{" * 32 + "a" + "}" * 32).texts == ["a"]
    with pytest.raises(ValueError, match="max_variants must be"):
        expand("a", max_variants=0)
    with pytest.raises(ValueError, match="one string"):
        expand(["a"])


def test_huge_prompts_neither_recurse_nor_expand():
    assert expand("{" * 20_000 + "a" + "}" * 20_000, max_depth=20_000).texts == ["a"]
    assert expand("a|" * 2000, max_variants=2001).formula.endswith(")|2000")
    assert expand("{a|b}" + "{c}" * 20_000).texts[1] == "b" + "c" * 20_000
    with pytest.raises(PromptError, match="at least"):
        expand("{a|b}" * 20_000)
    with pytest.raises(PromptError, match="escapes nothing"):
        expand(r"~\[" * 20_000)


@settings(max_examples=300)
@given(PROMPTS, st.sampled_from([None, ["a"]]))
def test_any_string_parses_or_points_at_its_mistake(prompt, images):
    try:
        array = expand(prompt, images, max_variants=16, max_depth=3)
    except PromptError as error:
        assert 1 <= error.column <= len(prompt.split("\n")[error.line - 1]) + 1
        assert str(error).split("\n")[2].strip() == "^"
    else:
        leaves = re.findall(r"\d+", re.sub(r"\[.*?\]", "", array.formula))
        assert sorted(map(int, leaves)) == list(range(len(array.variants)))
        assert len(array.variants) <= 16


@settings(max_examples=200)
@given(PROMPTS, st.sampled_from([None, ["a"]]))
@example(r"\[2]<image:a>", ["a"])
def test_escaped_text_stays_text(text, images):
    assert expand(escape(text), images).variants == (((text,) if text else ()),)
    array = expand(f"x~{escape(text)}", images)
    assert (array.texts, array.formula) == (["x", text], "0~1")


def _concatenated(left, right):
    """A tree is a text, or an operator with two trees."""
    if not isinstance(right, str):
        return right[0], _concatenated(left, right[1]), _concatenated(left, right[2])
    return left + right if isinstance(left, str) else (left[0], *(_concatenated(one, right) for one in left[1:]))


def _combine(symbol, left, right):
    tree = (symbol, left[1], right[1]) if symbol else _concatenated(left[1], right[1])
    return f"{{{left[0]}}}{symbol}{{{right[0]}}}", tree


@given(
    st.recursive(
        st.text("ab ", max_size=2).map(lambda text: (text, text)),
        lambda inner: st.builds(_combine, st.sampled_from(["", "", *"|^&/~"]), inner, inner),
        max_leaves=8,
    )
)
def test_expansion_equals_distributing_over_a_tree(case):
    def written(tree):
        return repr(tree) if isinstance(tree, str) else f"({written(tree[1])}{tree[0]}{written(tree[2])})"

    array = expand(case[0])
    formula = re.sub(r"\d+", lambda slot: repr(array.texts[int(slot[0])]), array.formula)
    assert written(case[1]) in (formula, f"({formula})")
