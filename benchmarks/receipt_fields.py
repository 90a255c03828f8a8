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


def scores(rows: Sequence[dict[str, str]], questions: Sequence[Question]) -> list[str]:
    """The valid rows, the right values of each field, and their sum."""
    validator = Draft202012Validator(schema := json.loads(SCHEMA.read_text()))
    objects = {Path(row["file"]).resolve(): {name: row[name] for name in schema["properties"]} for row in rows}
    right, asked = Counter[str](), Counter[str]()
    for question in questions:
        asked[field := question.id.rpartition("-")[2]] += 1
        right[field] += any(contains(objects[question.image.resolve()][field], one) for one in question.answers)
    return [
        f"{sum(map(validator.is_valid, objects.values()))}/{len(rows)}",
        *(f"{right[field]}/{asked[field]}" for field in schema["properties"]),
        f"{right.total()}/{asked.total()}",
    ]


def main() -> None:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    parser.add_argument("questions", type=Path, metavar="QUESTIONS")
    parser.add_argument("--work", type=Path, default=Path("leanvlm-receipts"), help="the folder for the tables")
    arguments, flags = parser.parse_known_args()
    questions, body = read_questions([arguments.questions]), list[list[str]]()
    for method in reversed(METHODS):
        rows = extract(arguments.images, arguments.work / f"{method}.csv", ["--method", method, *flags])
        body.insert(0, [method, *scores(rows, questions)])
    print(markdown_table(["Method", "Valid rows", "Company", "Date", "Total", "All fields"], body))


if __name__ == "__main__":
    main()
