"""Turn a folder of receipts into a CSV with `leanvlm ask`, pruned and unpruned, and score the fields.

QUESTIONS is a file for `leanvlm eval`, whose ids end in -company, -date and -total. The same command resumes. Other
flags go to `leanvlm ask`.
"""

import csv
import json
import subprocess
import sys
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from jsonschema import Draft202012Validator  # type: ignore[import-untyped]

from leanvlm.cli.terminal import markdown_table
from leanvlm.evaluation.metrics import contains
from leanvlm.evaluation.questions import Question, read_questions

SCHEMA = Path(__file__).resolve().parents[1] / "examples" / "receipt.schema.json"
PROMPT = "What are the name of the company, the date and the total amount on this receipt? Answer in JSON."
METHODS = ("none", "auto")  # the first gives the stock model's answers


def extract(images: Path, out: Path, flags: Sequence[str]) -> list[dict[str, str]]:
    """The rows, as a program that opens the CSV gets them. Those that failed count as wrong."""
    command = [sys.executable, "-m", "leanvlm", "ask", str(images), PROMPT, "--schema", str(SCHEMA), "--out", str(out)]
    if (status := subprocess.run([*command, *flags], stdout=sys.stderr).returncode) not in (0, 1):
        raise SystemExit(status)
    with out.open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


def field_of(question: Question) -> str:
    return question.id.rpartition("-")[2]


def judged(rows: Sequence[dict[str, str]], questions: Sequence[Question]) -> list[tuple[bool, float]]:
    """For each question, whether its field is right, and the model's confidence in it."""
    by_file, results = {Path(row["file"]).resolve(): row for row in rows}, []
    for question in questions:
        row, field = by_file[question.image.resolve()], field_of(question)
        is_right = any(contains(row[field], one) for one in question.answers)
        results.append((is_right, float(row.get(f"{field} confidence") or 0)))
    return results


def sorting(results: Sequence[tuple[bool, float]]) -> list[str]:
    """The area under the ROC curve, and the right values among the surest and the least sure quarter."""
    right, wrong = ([confidence for is_right, confidence in results if is_right == kind] for kind in (True, False))
    wins = [(one > other) + (one == other) / 2 for one in right for other in wrong]
    ordered, quarter = [is_right for is_right, _ in sorted(results, key=lambda one: one[1])], len(results) // 4
    ends = ordered[len(ordered) - quarter :], ordered[:quarter]
    return [f"{fmean(wins):.2f}" if wins else "-", *(f"{sum(end)}/{quarter}" for end in ends)]


def scores(rows: Sequence[dict[str, str]], questions: Sequence[Question]) -> list[str]:
    """The valid rows, the right values of each field, their sum, and how well the confidence sorts them."""
    validator = Draft202012Validator(schema := json.loads(SCHEMA.read_text()))
    objects = [{name: row[name] for name in schema["properties"]} for row in rows]
    results, asked = judged(rows, questions), Counter(map(field_of, questions))
    right = Counter(field_of(one) for one, (is_right, _) in zip(questions, results, strict=True) if is_right)
    return [
        f"{sum(map(validator.is_valid, objects))}/{len(rows)}",
        *(f"{right[field]}/{asked[field]}" for field in schema["properties"]),
        f"{right.total()}/{asked.total()}",
        *sorting(results),
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    parser.add_argument("questions", type=Path, metavar="QUESTIONS")
    parser.add_argument("--work", type=Path, default=Path("leanvlm-receipts"), help="the folder for the tables")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    arguments, flags = parser.parse_known_args()
    questions, body = read_questions([arguments.questions]), list[list[str]]()
    for method in reversed(arguments.methods):
        rows = extract(arguments.images, arguments.work / f"{method}.csv", ["--method", method, *flags])
        body.insert(0, [method, *scores(rows, questions)])
    header = ["Method", "Valid rows", "Company", "Date", "Total", "All fields"]
    print(markdown_table([*header, "AUROC of the confidence", "Surest quarter", "Least sure quarter"], body))


if __name__ == "__main__":
    main()
