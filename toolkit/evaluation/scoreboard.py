"""From replies and times to figures with intervals."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from .examiner import Reply
from .questions import Question, by_group

DRAWS = 4000
PRIOR = 0.5  # the weight of one imagined loss and one imagined gain


def paired_share(ours: Sequence[float], stock: Sequence[float], images: Sequence[str]) -> dict[str, float] | None:
    """Our score over the stock model's on the same questions, with its 95% interval. None if that scored nothing.

    A Bayesian bootstrap (Rubin, 1981) over images, since questions on one image fail together. The prior keeps a few
    questions on which the two agree from looking like proof.
    """
    if not sum(stock):
        return None
    image = np.unique(images, return_inverse=True)[1]
    totals = np.stack([np.bincount(image, scores) for scores in (ours, stock)], axis=1)
    random = np.random.default_rng(0)
    drawn = np.stack([random.exponential(size=len(totals)) @ totals for _ in range(DRAWS)])
    drawn += random.gamma(PRIOR, size=(DRAWS, 2))
    value, (low, high) = sum(ours) / sum(stock), np.quantile(drawn[:, 0] / drawn[:, 1], [0.025, 0.975])
    return {"value": value, "low": min(value, float(low)), "high": max(value, float(high))}


def quality(questions: Sequence[Question], ours: Sequence[Reply], stock: Sequence[Reply]) -> dict[str, Any]:
    rows = [
        (question, own["text"], theirs["text"]) for question, own, theirs in zip(questions, ours, stock, strict=True)
    ]
    right = [question.score(own, theirs) for question, own, theirs in rows]
    stock_right = [question.score(theirs, theirs) for question, _, theirs in rows]
    share = paired_share(right, stock_right, [question.image_digest for question in questions])
    if share and min(stock_right) == 1:  # there is nothing to gain
        share["high"] = min(share["high"], 1.0)
    return {
        "questions": len(questions),
        "right": round(sum(right), 2),  # a whole number, unless a metric gives partial credit
        "score": fmean(right),
        "share": share,
        "agreement": fmean(question.agree(own, theirs) for question, own, theirs in rows),
        **{name: fmean(reply[name] for reply in ours) for name in ("cache_bytes", "keep", "tower_keep")},
    }


def speed(ours: Sequence[float], stock: Sequence[float]) -> dict[str, Any]:
    """The mean time, and the ratio of the total times with its range over the questions."""
    if not ours:
        return {"timed": 0, "seconds": None, "speedup": None}
    ratios = [theirs / own for own, theirs in zip(ours, stock, strict=True)]
    speedup = {"value": sum(stock) / sum(ours), "min": min(ratios), "max": max(ratios)}
    return {"timed": len(ours), "seconds": fmean(ours), "speedup": speedup}


def scoreboard(
    questions: Sequence[Question],
    replies: dict[str, list[Reply]],
    timed: Sequence[Question],
    times: dict[str, list[float]],
) -> list[dict[str, Any]]:
    """A result for each name in `replies`, whose first is the stock model: in all, and for each file under `sets`."""
    stock = next(iter(replies))

    def figures(name: str, group: str | None) -> dict[str, Any]:
        def within(values: Sequence[Any], asked: Sequence[Question]) -> list[Any]:
            return [value for value, question in zip(values, asked, strict=True) if group in (None, question.group)]

        return {
            **quality(*(within(values, questions) for values in (questions, replies[name], replies[stock]))),
            **speed(within(times[name], timed), within(times[stock], timed)),
        }

    return [
        {"name": name, **figures(name, None), "sets": {group: figures(name, group) for group in by_group(questions)}}
        for name in replies
    ]
