"""The flags that only `ask` has."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from ..defaults import BATCH_SIZE
from .options import add_count, add_image_folder_flag, add_ray_flag, whole_number

PAGE_RANGE = re.compile(r"([1-9]\d{0,8})(?:(-)([1-9]\d{0,8})?)?")


def add_request_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("requests", "With --batch, these are the defaults of its lines.")
    group.add_argument("--system", metavar="TEXT", help="a system prompt")
    meaning = "a conversation as JSON, to answer, or to go before the question"
    group.add_argument("--messages", type=Path, metavar="FILE", help=meaning)
    group.add_argument("--schema", metavar="FILE", help="a JSON Schema that the answer follows; or that JSON itself")
    group.add_argument("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    group.add_argument("--top-p", type=float, metavar="P", help="sample among the likeliest tokens, of this mass")
    group.add_argument("--top-k", type=whole_number, metavar="K", help="sample among the K likeliest tokens")
    group.add_argument("--seed", type=whole_number, metavar="N", help="makes sampling repeatable")
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this; may be repeated")
    group.add_argument("--reasoning-effort", metavar="EFFORT", help="for a thinking model; none turns the thought off")


def add_table_flags(parser: ArgumentParser) -> None:
    meaning = "A folder, a quoted pattern, a PDF, a multi-page TIFF, or any of the first four flags gives rows."
    group = parser.add_argument_group("many answers", meaning)
    meaning = "in place of QUESTION; may be repeated"
    group.add_argument("--question", action="append", default=[], dest="questions", metavar="TEXT", help=meaning)
    group.add_argument("--pages", type=page_ranges, metavar="1-3,7,10-", help="of each file (default: all)")
    group.add_argument("--per", choices=["page", "file"], help="what a row is about (default: page)")
    meaning = "a table as .csv, .tsv or .jsonl, or documents as .md, .html or .json; the same command resumes it"
    group.add_argument("--out", type=Path, metavar="FILE", help=meaning)
    group.add_argument("--delimiter", choices=[",", ";"], metavar="CHAR", help="of a .csv --out: , (default) or ;")
    add_count(group, "--batch-size", meaning=f"default: {BATCH_SIZE}")
    add_image_folder_flag(group)
    add_ray_flag(group)


def page_ranges(text: str) -> list[range]:
    ranges = []
    for part in text.replace(" ", "").split(","):
        if match := PAGE_RANGE.fullmatch(part):
            ranges.append(range(int(match[1]), int(match[3] or (sys.maxsize - 1 if match[2] else match[1])) + 1))
        if not match or not ranges[-1]:
            raise ArgumentTypeError(f"must be pages from 1 up, such as 1-3,7,10-; got {text!r}")
    return ranges
