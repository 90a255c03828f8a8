"""From replies and times to figures with intervals, and to a plot of score against time."""

from collections.abc import Sequence
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from statistics import fmean

import numpy as np

from leanvlm.utils.checks import InputError

from ..runtime.processes import Item
from ..storage.files import Json, require_writable
from ..storage.staging import staged
from .evaluator import StoredReply
from .questions import Question, by_group

DRAWS = 4000
PRIOR = 0.5  # the weight of one imagined loss and one imagined gain
FORMATS = (".png", ".svg", ".pdf")
MARKERS = "osD^vP<X>*h"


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


def quality(questions: Sequence[Question], ours: Sequence[StoredReply], stock: Sequence[StoredReply]) -> Json:
    rows = [(one, own["text"], theirs["text"]) for one, own, theirs in zip(questions, ours, stock, strict=True)]
    right = [question.score(own, theirs) for question, own, theirs in rows]
    stock_right = [question.score(theirs, theirs) for question, _, theirs in rows]
    share = paired_share(right, stock_right, [question.image_digest for question in questions])
    if share and min(stock_right) == 1:  # there is nothing to gain
        share["high"] = min(share["high"], 1.0)
    labelled = [score for question, score in zip(questions, right, strict=True) if question.answers]
    return {
        "questions": len(questions),
        "labelled": len(labelled),
        "right": round(sum(labelled), 2) if labelled else None,  # whole, unless a metric gives partial credit
        "score": fmean(labelled) if labelled else None,
        "share": share,
        "agreement": fmean(question.agree(own, theirs) for question, own, theirs in rows),
        **{name: fmean(map(itemgetter(name), ours)) for name in ("cache_bytes", "keep", "tower_keep")},
    }


def speed(ours: Sequence[float], stock: Sequence[float]) -> Json:
    """The mean time, and the ratio of the total times with its range over the questions."""
    if not ours:
        return {"timed": 0, "seconds": None, "speedup": None}
    ratios = [theirs / own for own, theirs in zip(ours, stock, strict=True)]
    speedup = {"value": sum(stock) / sum(ours), "min": min(ratios), "max": max(ratios)}
    return {"timed": len(ours), "seconds": fmean(ours), "speedup": speedup}


def scoreboard(
    questions: Sequence[Question],
    replies: dict[str, list[StoredReply]],
    timed: Sequence[Question],
    times: dict[str, list[float]],
) -> list[Json]:
    """A result for each name in `replies`, whose first is the stock model: in all, and for each file under `sets`."""
    stock = next(iter(replies))

    def figures(name: str, group: str | None) -> Json:
        def within(values: Sequence[Item], asked: Sequence[Question]) -> list[Item]:
            return [value for value, question in zip(values, asked, strict=True) if group in (None, question.group)]

        return {
            **quality(within(questions, questions), *(within(replies[one], questions) for one in (name, stock))),
            **speed(within(times[name], timed), within(times[stock], timed)),
        }

    return [
        {"name": name, **figures(name, None), "sets": {group: figures(name, group) for group in by_group(questions)}}
        for name in replies
    ]


def require_plottable(path: Path) -> None:
    if find_spec("matplotlib") is None:
        raise InputError("Plotting needs matplotlib. Run: pip install matplotlib")
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot plot to {path}. End its name in one of: {', '.join(FORMATS)}.")
    require_writable(path)


def plot_scores(results: Sequence[Json], title: str, path: Path) -> None:
    """The first result is the stock model's. Bars are the paired intervals, scaled by its score."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.8), layout="constrained")
    shown, label = ("score", "score, %") if results[0]["labelled"] else ("agreement", "agreement with stock, %")
    axes, stock = figure.subplots(), 100 * results[0][shown]
    axes.axhline(stock, color="grey", linewidth=0.8, linestyle="--")
    for index, result in enumerate(results):
        share = result["share"] if index else None
        bars = share and [[stock * (share["value"] - share["low"])], [stock * (share["high"] - share["value"])]]
        point, marker = (result["seconds"], 100 * result[shown]), MARKERS[index % len(MARKERS)]
        axes.errorbar(*point, bars, label=result["name"], marker=marker, linestyle="none", elinewidth=0.8, capsize=2)
    axes.set(xlabel="seconds from image file to finished answer", ylabel=label, xlim=(0, None))
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right upper", fontsize="small", frameon=False)
    with staged(path) as partial:
        figure.savefig(partial, dpi=110)
