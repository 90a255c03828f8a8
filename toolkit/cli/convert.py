"""`leanvlm convert`: converting or assembling, and pushing."""

import json
from argparse import Namespace
from pathlib import Path

from leanvlm.conversions.assembly import assemble, assembled_config
from leanvlm.conversions.model_card import NEEDS_TRAINING, NOT_FOR_RETRIEVAL, read_card
from leanvlm.conversions.publishing import push, require_pushable
from leanvlm.conversions.repository import convert, target_config
from leanvlm.conversions.sources import require_outside
from leanvlm.utils.checks import InputError

from ..runtime.loader import at_revision
from .command_flags import ASSEMBLING, CONVERTING
from .loading_flags import advise_tuning, pruning_choice
from .terminal import emit, one_line, say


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
    advise_tuning(settings)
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
        raise InputError(f"The required arguments are either {CONVERTING}, or {ASSEMBLING}.")
    if arguments.vision_revision and not arguments.vision:
        raise InputError("--vision-revision is the revision of --vision. Give both, or leave it out.")
    if arguments.public and arguments.push is None:
        raise InputError("--public is for the repository of --push. Give both, or leave it out.")
