"""The tables that `leanvlm eval` prints."""

from ..storage.files import Json
from .terminal import markdown_table, one_line, share_cell, speedup_cell

MOST_ROWS = 20  # of differing replies, for each of the settings
WIDTH, CONTEXT = 60, 15  # characters of a reply, and how many of them stand before the first difference


def format_report(report: Json) -> str:
    results = report["results"]
    lines = [
        one_line("{model}; {hardware}; {dtype}".format(**report)),
        "{questions} questions, {timed} of them timed. In brackets: a share's paired 95% interval, and a speed-up's "
        "range over the questions.".format(**results[0]),
    ]
    if not results[0]["labelled"]:
        lines.append("Without answers, replies are only compared. One that differs may be better or worse.")
    elif report["without_answers"]:
        lines.append(
            f"{report['without_answers']} have no answers. They are left out of Right and Score, and add to the share "
            "of stock if they agree with it."
        )
    lines += ["", _table(results)]
    for group in results[0]["sets"] if len(results[0]["sets"]) > 1 else ():
        own = [{"name": one["name"], **one["sets"][group]} for one in results]
        lines += ["", f"{one_line(group)}:", "", _table(own)]
    for one in results[1:] if report["without_answers"] else ():
        lines += ["", _differences([row for row in report["replies"] if not row["answers"]], one["name"])]
    return "\n".join(lines)


def _table(results: list[Json]) -> str:
    rows = [_cells(one, is_stock=not index) for index, one in enumerate(results)]
    return markdown_table([*rows[0]], [[*row.values()] for row in rows])


def _cells(result: Json, is_stock: bool) -> dict[str, str]:
    share = share_cell(None if is_stock else result["share"])
    if result["labelled"]:
        quality = {
            "Right": f"{result['right']}/{result['labelled']}",
            "Score": f"{result['score']:.1%}",
            "Share of stock": share,
            "Agreement": f"{result['agreement']:.0%}",
        }
    else:
        same = f"{round(result['agreement'] * result['questions'], 2):g}/{result['questions']}"
        quality = {"Same as stock": "-" if is_stock else same, "Agreement": share}
    return {
        "Settings": result["name"],
        **quality,
        "Seconds": "-" if result["seconds"] is None else f"{result['seconds']:.2f}",
        "Speed-up": speedup_cell(None if is_stock else result["speedup"]),
        "Cache, MB": f"{result['cache_bytes'] / 1e6:.1f}",
    }


def _differences(rows: list[Json], name: str) -> str:
    """The replies that are not stock's letter for letter, from the least alike on."""
    differing = [row for row in rows if row["replies"][name] != row["replies"]["stock"]]
    if not differing:
        return f"{one_line(name)}: every reply is the stock model's."
    body = [
        [row["id"], *side_by_side(row["replies"]["stock"], row["replies"][name]), _agreement(row["agreement"][name])]
        for row in sorted(differing, key=lambda row: row["agreement"][name])[:MOST_ROWS]
    ]
    rest = f" These are {MOST_ROWS} of them; --json has all." if len(differing) > MOST_ROWS else ""
    title = f"{one_line(name)}: the text differs in {len(differing)} of {len(rows)} replies.{rest}"
    return f"{title}\n\n{markdown_table(['Question', 'stock', name, 'Agrees'], body)}"


def _agreement(share: float) -> str:
    return f"{share:.0%}" if 0 < share < 1 else "yes" if share else "no"


def side_by_side(one: str, other: str) -> list[str]:
    """Long replies are shown where they first differ."""
    shared = next((place for place, letter in enumerate(one) if other[place : place + 1] != letter), len(one))
    start = max(0, shared - CONTEXT) if max(len(one), len(other)) > WIDTH else 0
    return ["…" * (start > 0) + text[start:][:WIDTH] + "…" * (len(text) > start + WIDTH) for text in (one, other)]
