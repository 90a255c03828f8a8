import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leanvlm import expand
from leanvlm.generation.distributions import Merger
from tests.generation.plain_arrays import Plain

A, B, C, D = (0.5, 0.3, 0.2), (0.1, 0.6, 0.3), (0.2, 0.2, 0.6), (0.25, 0.5, 0.25)


def merged(prompt, *distributions, dtype=torch.float32, **options):
    logits = torch.tensor(distributions, dtype=torch.float64).to(dtype).log()[:, None]
    return Merger(expand(prompt).operations, **options)(logits)[0].exp().tolist()


def normalised(*values):
    return [value / sum(values) for value in values]


@pytest.mark.parametrize(
    ("prompt", "operands", "expected"),
    [
        ("A&B", (A, B), (0.1724, 0.6207, 0.2069)),
        ("A|B", (A, B), (0.3182, 0.4256, 0.2562)),
        ("A^B", (A, B), (0.8065, 0, 0.1935)),
        ("A/B", (A, B), (0.8108, 0.0811, 0.1081)),
        ("A~B", (A, B), (0.8982, 0.0539, 0.0479)),
        ("A&{A/B}", (A, A, B), (0.8982, 0.0539, 0.0479)),
        ("A|A", (A, A), (0.4774, 0.3090, 0.2135)),
        ("A|B|C", (A, B, C), (0.2661, 0.3173, 0.4166)),
        ("A|{B|C}", (A, B, C), (0.3384, 0.3422, 0.3194)),
        ("{A|B}{C~D}", (A, B, C, D), (0.3922, 0.4646, 0.1431)),
        (r"A~\[0]B", (A, B), A),
        (r"A~\[2]B", (A, B), normalised(0.5**3 / 0.1**2, 0.3**3 / 0.6**2, 0.2**3 / 0.3**2)),
        (r"A&\[2,0.5]B", (A, B), normalised(0.25 * 0.1**0.5, 0.09 * 0.6**0.5, 0.04 * 0.3**0.5)),
        (r"A/\[2]B", (A, B), normalised(0.5 / 0.01, 0.3 / 0.36, 0.2 / 0.09)),
        (r"A|\[3,1]B", (A, B), normalised(1.6 - 0.25 * 5 / 29, 1.5 - 0.25 * 18 / 29, 0.9 - 0.25 * 6 / 29)),
        (r"B|\[3]A", (B, A), normalised(1.6 - 0.25 * 5 / 29, 1.5 - 0.25 * 18 / 29, 0.9 - 0.25 * 6 / 29)),
        (r"A|\[0,1]B", (A, B), B),
        (r"A|\[5,5]B", (A, B), (0.3182, 0.4256, 0.2562)),
    ],
)
def test_values(prompt, operands, expected):
    assert merged(prompt, *operands) == pytest.approx(expected, abs=6e-5)


def test_or_is_the_mean_without_overlap_and_never_negative():
    assert merged("A|B", A, B, overlap_factor=0) == pytest.approx((0.3, 0.45, 0.25))
    assert merged("A|B", (0.9, 0.099, 0.001), (0.001, 0.099, 0.9)) == pytest.approx((0.5, 0, 0.5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("prompt", "operands", "expected"),
    [
        ("A~B", (A, (0.5, 0.5, 0)), (0, 0, 1)),
        ("A~B", (A, (1, 0, 0)), (0, 9 / 13, 4 / 13)),
        ("A/B", ((0.5, 0.5, 0), (0.75, 0.25, 0)), (0.25, 0.75, 0)),
        ("A^B", (A, (1, 1, 1)), A),
        ("A&B", ((1, 0, 0), (0, 0.5, 0.5)), (1, 0, 0)),
        ("A|B", ((1, 0, 0), (0, 1, 0)), (0.5, 0.5, 0)),
        (r"A&\[0]B", (A, (0, 1, 0)), A),
    ],
)
def test_zeros(prompt, operands, expected, dtype):
    assert merged(prompt, *operands, dtype=dtype) == pytest.approx(expected, abs=1e-3)


def test_the_cut_off_keeps_what_the_left_operand_finds_plausible():
    a, b = (0.6, 0.35, 0.05), (0.7, 0.2999, 0.0001)
    assert merged("A~B", a, b)[2] > 0.9
    assert merged("A~B", a, b, plausibility=0.1) == pytest.approx(normalised(0.36 / 0.7, 0.1225 / 0.2999, 0))
    assert merged("A/B", a, b, plausibility=1) == [1, 0, 0]
    assert merged("A~B", a, b, plausibility=0) == merged("A~B", a, b)


@pytest.mark.parametrize("name", ["overlap_factor", "plausibility"])
@pytest.mark.parametrize("value", [-0.1, 1.1, float("nan"), "0.5"])
def test_shares_are_checked(name, value):
    with pytest.raises(ValueError, match=f"{name} must be a number from 0 to 1"):
        Merger((), **{name: value})


@given(st.lists(st.sampled_from("|&/~"), min_size=2, max_size=2), st.sampled_from("|^&/~"), st.integers(0, 99))
def test_batched_log_space_equals_float64(inner, outer, seed):
    logits = 3 * torch.randn(4, 3, 20, generator=torch.Generator().manual_seed(seed))
    actual = Merger(expand(f"{{a{inner[0]}b}}{outer}{{c{inner[1]}d}}").operations, overlap_factor=0.01)(logits)
    for sequence, row in enumerate(actual):
        operands = {
            name: Plain(own[sequence].double().softmax(-1), 0.01) for name, own in zip("abcd", logits, strict=True)
        }
        left, right = (
            eval(f"{x}{s}{y}".replace("~", ">>"), operands) for x, s, y in zip("ac", inner, "bd", strict=True)
        )
        right.p.clamp_(min=1e-150)
        expected = eval(f"left{outer}right".replace("~", ">>"), {"left": left, "right": right})
        torch.testing.assert_close(row.exp().double(), expected.p, atol=1e-3, rtol=0)
