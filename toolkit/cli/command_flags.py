"""Each command's flags. The docstring of its function is its help."""

import json
from argparse import ArgumentParser, ArgumentTypeError, _ArgumentGroup
from pathlib import Path

from leanvlm.conversions.published_retriever import GETTING_A_RETRIEVER
from leanvlm.generation.defaults import DEFAULT_NEW_TOKENS, MAX_DEPTH, MAX_VARIANTS, OVERLAP_FACTOR

from ..defaults import DEFAULT_QUESTION, FRAMES, SHAPE_NAMES, USUAL_LIMIT
from .ask_flags import add_request_flags, add_table_flags
from .options import (
    add_adapter_flag,
    add_compile_flag,
    add_count,
    add_image_folder_flag,
    add_limit_flags,
    add_loading_flags,
    add_max_pixels_flag,
    add_model_flag,
    add_pruning_flags,
    add_quantize_flag,
    add_ray_flag,
    whole_number,
)

ASKING = """%(prog)s [options] IMAGE... QUESTION
       %(prog)s [options] FOLDER|PDF|PATTERN... QUESTION [--out TABLE.csv]
       %(prog)s [options] FOLDER|PDF|PATTERN... [PROMPT] --out DOCUMENT.md
       %(prog)s [options] --messages FILE [IMAGE...] [QUESTION]
       %(prog)s [options] --video FILE [IMAGE...] QUESTION
       %(prog)s [options] --audio CLIP [IMAGE...] [QUESTION]
       %(prog)s [options] --chat IMAGE... [QUESTION]
       %(prog)s [options] --batch REQUESTS --out ANSWERS.jsonl"""
CONVERTING, ASSEMBLING = "SOURCE OUT", "--family smallvlm --vision TOWER --text LM OUT"
ENCODING = ("chunks", "min_pixels", "max_pixels")


def add_ask_flags(parser: ArgumentParser) -> None:
    """Answer a question about images, documents, audio or video; or a file of requests; or chat."""
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files, PDFs or folders").required = False
    _add_asking_flags(parser, needs_question=False)
    add_count(parser, "--max-new-tokens", meaning=USUAL_LIMIT)
    parser.add_argument("--audio", action="append", default=[], metavar="CLIP", help="an audio file; may be repeated")
    parser.add_argument("--video", action="append", default=[], metavar="FILE", help="a video file; may be repeated")
    add_count(parser, "--frames", FRAMES, "of each video")
    meaning = "text that the answer probably repeats, such as a PDF's text layer; it only saves time"
    parser.add_argument("--draft", type=Path, metavar="FILE", help=meaning)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--chat", action="store_true", help="read further questions from stdin, one per line")
    mode.add_argument("--batch", type=Path, metavar="REQUESTS", help="answer a file of JSON Lines, JSON or CSV")
    add_request_flags(parser)
    add_table_flags(parser)
    add_limit_flags(parser)
    parser.usage = ASKING


def _add_asking_flags(parser: ArgumentParser, needs_question: bool = True) -> None:
    parser.add_argument("question", metavar="QUESTION", help="in quotes").required = needs_question
    add_model_flag(parser)
    add_adapter_flag(parser)
    add_max_pixels_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of streaming")
    parser.add_argument("--allow-urls", action="store_true", help="fetch media that are http or https addresses")
    add_loading_flags(parser)
    add_quantize_flag(parser)
    add_compile_flag(parser)
    add_pruning_flags(parser)


def add_convert_flags(parser: ArgumentParser) -> None:
    """Write a Hub repository that prunes where leanvlm is not installed."""
    parser.usage = f"%(prog)s [options] {CONVERTING}\n       %(prog)s [options] {ASSEMBLING}"
    # With --family, the only folder lands in `source`. nargs="?" would forbid flags between the two.
    parser.add_argument("source", metavar="SOURCE", help="a Hub id or a folder").required = False
    parser.add_argument("out", metavar="OUT", help="the new folder").required = False
    parser.add_argument("--revision", help="of SOURCE, or of LM, on the Hub: a branch, a tag or a commit")
    parser.add_argument("--force", action="store_true", help="replace OUT and all that it holds, and the model in REPO")
    parser.add_argument("--push", metavar="REPO", help="also upload OUT to this Hub repository; a new one is private")
    parser.add_argument("--public", action="store_true", help="with --push, make a new repository public")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--markers", type=_markers, metavar="JSON", help="for Megrez-O: its marker tokens, if not found"
    )
    parts = parser.add_argument_group("assembling", "Join two models by a new projector, which then needs training.")
    meaning = "smallvlm: assemble one; chunked: make SOURCE a retrieval model"
    parts.add_argument("--family", choices=["smallvlm", "chunked"], help=meaning)
    meaning = "a SigLIP2 NaFlex model's Hub id or folder; for the original LLaVA-1.5, its CLIP"
    parts.add_argument("--vision", metavar="TOWER", help=meaning)
    parts.add_argument("--vision-revision", metavar="REVISION", help="of TOWER on the Hub")
    parts.add_argument("--text", metavar="LM", help="a Llama's Hub id or folder")
    add_pruning_flags(parser)


def _markers(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        raise ArgumentTypeError(f"""must be JSON, such as '{{"audio_start": "<audio>"}}'; got {text!r}""") from None


def add_bench_flags(parser: ArgumentParser) -> None:
    """Time the stock model beside pruned ones."""
    source = parser.add_mutually_exclusive_group()
    add_model_flag(source)
    source.add_argument("--shape", choices=SHAPE_NAMES, help="an architecture with random weights")
    parser.add_argument("--image", help="default: the sample image")
    parser.add_argument("--question", help=f"for --model (default: {DEFAULT_QUESTION})")
    add_count(parser, "--batch", 1, "unequal rows, also timed alone")
    add_count(parser, "--rounds", 5)
    add_count(parser, "--new-tokens", 16)
    parser.add_argument("--journal", type=Path, metavar="FILE", help="save each round here, and resume from it")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    add_loading_flags(parser)
    add_quantize_flag(parser)
    add_pruning_flags(parser, several=True)
    add_limit_flags(parser, "image_pixels")


def add_eval_flags(parser: ArgumentParser) -> None:
    """Score and time several settings beside the stock model, on your own images."""
    _add_question_flags(parser)
    add_quantize_flag(parser, several=True)
    timed = "questions of each file to time (default: %(default)s)"
    parser.add_argument("--timed", type=whole_number, default=5, metavar="N", help=timed)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw score against time, as .png, .svg or .pdf")


def _add_question_flags(parser: ArgumentParser) -> None:
    meaning = "JSON Lines, JSON or CSV, a set each; or with --question, folders, images and PDFs"
    parser.add_argument("questions", nargs="+", type=Path, metavar="QUESTIONS", help=meaning)
    meaning = "ask this about every image and page, and compare with stock's replies; may be repeated"
    parser.add_argument("--question", action="append", metavar="TEXT", help=meaning)
    meaning = "the share of the stock model's score that is to be kept (default: %(default)s)"
    parser.add_argument("--quality", type=float, default=0.98, metavar="SHARE", help=meaning)
    add_image_folder_flag(parser)
    parser.add_argument("--metric", metavar="NAME", help="for the questions that name none (default: contains)")
    add_model_flag(parser)
    add_adapter_flag(parser)
    add_count(parser, "--sample", meaning="use only N questions of each file")
    add_count(parser, "--max-new-tokens", meaning="default: 16, or 1500 for the metric words")
    meaning = "keeps finished work, to resume from and to share between runs (default: %(default)s)"
    parser.add_argument("--work", type=Path, default=Path("leanvlm-work"), metavar="FOLDER", help=meaning)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    add_loading_flags(parser)
    add_pruning_flags(parser, several=True, methods=True)
    add_limit_flags(parser, "image_pixels", "prompt_tokens")


def add_tune_flags(parser: ArgumentParser) -> None:
    """Find the fastest settings that keep a share of the stock model's score on your own questions."""
    _add_question_flags(parser)
    add_quantize_flag(parser)
    parser.add_argument("--out", type=Path, default=Path("pruning.json"), metavar="FILE", help="default: %(default)s")
    add_count(parser, "--timed", 3, "questions of each file to time")


def add_show_flags(parser: ArgumentParser) -> None:
    """Draw what was skipped, dropped, merged and kept of an image at each stage."""
    parser.add_argument("image", metavar="IMAGE", help="an image file")
    _add_asking_flags(parser)
    add_count(parser, "--max-new-tokens", meaning=USUAL_LIMIT)
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: IMAGE-pruning.png in the current folder")
    add_limit_flags(parser, "image_pixels", "prompt_tokens")


def add_mix_flags(parser: ArgumentParser) -> None:
    """Continue a prompt with Boolean operators over texts and images, such as "a {red|grey} fox{~ at night}"."""
    parser.add_argument("prompt", metavar="PROMPT", help="in single quotes; the operators are | ^ & / ~, and {} groups")
    add_model_flag(parser, "any causal model, or one of ours")
    parser.add_argument("--image", action="append", metavar="NAME=FILE", help="binds <image:NAME>; may be repeated")
    parser.add_argument("--image-pruning", action="append", metavar="NAME=FILE", help="as --pruning, for one image")
    parser.add_argument("--allow-urls", action="store_true", help="fetch images that are http or https addresses")
    parser.add_argument("--chat", action="store_true", help="make each variant a user's turn")
    parser.add_argument("--think", action="store_true", help="with --chat, let each variant reason alone first")
    parser.add_argument("--max-thought-tokens", type=whole_number, default=2000, metavar="N", help="default: 2000")
    parser.add_argument("--answer-marker", metavar="TEXT", help="what ends a thought (default: </think>, or gpt-oss's)")
    parser.add_argument("--explain", action="store_true", help="print the variants and the formula, and load no model")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of streaming")
    _add_merging_flags(parser.add_argument_group("merging"))
    _add_sampling_flags(parser.add_argument_group("sampling", "Greedy, unless one of the first four is given."))
    add_loading_flags(parser)
    add_quantize_flag(parser)
    add_pruning_flags(parser)
    add_limit_flags(parser, "image_pixels")


def _add_merging_flags(group: _ArgumentGroup) -> None:
    default = "default: %(default)s"
    group.add_argument("--overlap-factor", type=float, default=OVERLAP_FACTOR, metavar="F", help=f"of |; {default}")
    group.add_argument("--plausibility", type=float, metavar="SHARE", help="the cut-off of ~ and /, such as 0.1")
    add_count(group, "--max-variants", MAX_VARIANTS)
    group.add_argument("--max-depth", type=whole_number, default=MAX_DEPTH, metavar="N", help=f"of groups; {default}")


def _add_sampling_flags(group: _ArgumentGroup) -> None:
    group.add_argument("--sample", action="store_true", help="draw each token from the merged distribution")
    group.add_argument("--temperature", type=float, metavar="T", help="0 is greedy")
    group.add_argument("--top-k", type=whole_number, metavar="K")
    group.add_argument("--top-p", type=float, metavar="P")
    group.add_argument("--seed", type=whole_number, metavar="N", help="makes sampling repeatable")
    group.add_argument("--repetition-penalty", type=float, metavar="R")
    group.add_argument("--bad-word", action="append", metavar="WORD", help="never write this; may be repeated")
    add_count(group, "--sequences", 1, "continuations")
    add_count(group, "--max-new-tokens", meaning=f"default: the model's, or {DEFAULT_NEW_TOKENS}")


def add_index_flags(parser: ArgumentParser) -> None:
    """Index images, folders and PDFs for search, with a vector for each band of a page."""
    parser.add_argument("pages", nargs="+", type=Path, metavar="PAGES", help="images, PDFs, and folders of them")
    parser.add_argument("--model", help=f"a converted retrieval model (default: the index's). {GETTING_A_RETRIEVER}")
    parser.add_argument("--out", type=Path, required=True, metavar="INDEX", help="a new folder, or an index to update")
    for name in ENCODING:
        add_count(parser, f"--{name.replace('_', '-')}", meaning="default: the model's")
    add_ray_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_loading_flags(parser)
    add_pruning_flags(parser)
    add_limit_flags(parser, "image_pixels")


def add_search_flags(parser: ArgumentParser) -> None:
    """Find the pages of an index, and the band of each, that fit a query best."""
    parser.add_argument("index", type=Path, metavar="INDEX", help="from leanvlm index")
    parser.add_argument("query", metavar="QUERY", help="in quotes")
    add_count(parser, "--top", 5)
    parser.add_argument("--model", help="where the index's model is now, if it has moved")
    meaning = "mark each hit on its page, in this folder (default: hits); or the best one, in this image file"
    parser.add_argument("--draw", type=Path, nargs="?", const=Path("hits"), metavar="PATH", help=meaning)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    add_loading_flags(parser)
    add_limit_flags(parser, "image_pixels", "prompt_tokens")
