"""Write a Hub repository that prunes where leanvlm is not installed."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from leanvlm.conversions.assembly import assemble, assembled_config
from leanvlm.conversions.model_card import NEEDS_TRAINING, NOT_FOR_RETRIEVAL, read_card
from leanvlm.conversions.publishing import push, require_pushable
from leanvlm.conversions.repository import convert, target_config
from leanvlm.conversions.sources import require_outside

from ..loader import at_revision
from .options import add_pruning_flags, pruning_choice
from .terminal import emit, one_line, say

CONVERTING, ASSEMBLING = "SOURCE OUT", "--family smallvlm --vision TOWER --text LM OUT"


def _markers(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        raise ArgumentTypeError(f"""must be JSON, such as '{{"audio_start": "<audio>"}}'; got {text!r}""") from None


def add_flags(parser: ArgumentParser) -> None:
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


def run(arguments: Namespace) -> None:
    _require_one_form(arguments)
    if arguments.force:
        require_outside(Path(arguments.out or arguments.source), pruning_choice(arguments).files)
    if arguments.push is not None:
        require_pushable(arguments.push, arguments.force)  # before the long work
    source = at_revision(arguments.text or arguments.source, arguments.revision)
    vision = arguments.vision and at_revision(arguments.vision, arguments.vision_revision)
    choice, family = pruning_choice(arguments), arguments.family
    if family == "smallvlm":
        settings = choice.one(assembled_config(vision, source))
        out = assemble(vision, source, arguments.source, settings, force=arguments.force)
        say(NEEDS_TRAINING)
    else:
        options = {"family": family, "markers": arguments.markers, "vision": vision}
        settings = choice.one(target_config(source, **options))
        out = convert(source, arguments.out, settings, force=arguments.force, **options)
        if NOT_FOR_RETRIEVAL in read_card(out).text:
            say(NOT_FOR_RETRIEVAL)
    result = {"out": str(out), "pruning": settings.to_dict()}
    if arguments.push is not None:
        result["pushed"] = push(out, arguments.push, public=arguments.public, force=arguments.force)
        say(f"pushed to {result['pushed']}")
    emit(json.dumps(result) if arguments.json else one_line(out))


def _require_one_form(arguments: Namespace) -> None:
    if arguments.family == "smallvlm":
        fits = arguments.vision and arguments.text and arguments.source and arguments.out is None
    else:
        fits = arguments.out and not (arguments.text or (arguments.vision and arguments.family))
    if not fits or (arguments.family and arguments.markers is not None):
        raise ValueError(f"The required arguments are either {CONVERTING}, or {ASSEMBLING}.")
    if arguments.vision_revision and not arguments.vision:
        raise ValueError("--vision-revision is the revision of --vision. Give both, or leave it out.")
    if arguments.public and arguments.push is None:
        raise ValueError("--public is for the repository of --push. Give both, or leave it out.")
