"""Score against time, one point per setting."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..files import require_writable, staged_file

FORMATS = (".png", ".svg", ".pdf")
MARKERS = "osD^vP<X>*h"


def require_plottable(path: Path) -> None:
    if find_spec("matplotlib") is None:
        raise ValueError("Plotting needs matplotlib. Run: pip install matplotlib")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"Cannot plot to {path}. End its name in one of: {', '.join(FORMATS)}.")
    require_writable(path)


def plot_scores(results: Sequence[dict[str, Any]], title: str, path: Path) -> None:
    """The first result is the stock model's. Bars are the paired intervals, scaled by its score."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.8), layout="constrained")
    axes, stock = figure.subplots(), 100 * results[0]["score"]
    axes.axhline(stock, color="grey", linewidth=0.8, linestyle="--")
    for index, result in enumerate(results):
        share = result["share"] if index else None
        bars = share and [[stock * (share["value"] - share["low"])], [stock * (share["high"] - share["value"])]]
        style: dict[str, Any] = {
            "marker": MARKERS[index % len(MARKERS)],
            "linestyle": "none",
            "elinewidth": 0.8,
            "capsize": 2,
        }
        axes.errorbar(result["seconds"], 100 * result["score"], bars, label=result["name"], **style)
    axes.set(xlabel="seconds from image file to finished answer", ylabel="score, %", xlim=(0, None))
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right upper", fontsize="small", frameon=False)
    with staged_file(path) as partial:
        figure.savefig(partial, dpi=110)
