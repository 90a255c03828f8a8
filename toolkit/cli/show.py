"""`leanvlm show`: answering, and saving the picture."""

import json
from argparse import Namespace
from operator import truediv
from pathlib import Path

from leanvlm.conversions.loading import load_config
from leanvlm.processors.chat_message import sources_in
from leanvlm.utils.checks import InputError

from ..evaluation.drawing import draw, panels
from ..storage.files import PICTURE_FORMATS, require_apart, require_writable
from ..storage.staging import staged
from .asking import answer
from .loading_flags import chosen_source, pruning_choice
from .terminal import emit, say


def run(arguments: Namespace) -> None:
    out = arguments.out or Path(f"{Path(arguments.image).stem}-pruning.png")
    if out.suffix.lower() not in PICTURE_FORMATS:
        raise InputError(f"Cannot draw to {out}. End its name in one of: {', '.join(PICTURE_FORMATS)}.")
    require_apart(out, "--out", [arguments.image], "image")
    require_apart(out, "--out", pruning_choice(arguments).files)
    require_writable(out)
    if not load_config(chosen_source(arguments)).supports_token_maps:
        raise InputError(
            "This model's tokens have no place in the picture: each sums up a whole slice, or the inputs do not say "
            "how the tiles lie. For the numbers, use ask --json."
        )
    done = answer([arguments.image], arguments)
    engine, title = done.engine, f"{arguments.question}  ->  {done.reply.text}"
    stages = panels(engine.model, engine.inputs([done.dialogue], engine.pruning), engine.pruning, done.reply.report)
    height, width = stages[0].view.size
    aspect = truediv(*sources_in(done.dialogue, "image")[0].size) if engine.config.tiled else width / height
    sheet = draw(stages, engine.processor.image_processor, aspect, title)
    with staged(out) as partial:
        sheet.save(partial)
    if arguments.json:
        emit(json.dumps({**done.result, "out": str(out), "stages": [panel.caption for panel in stages]}))
    say(f"wrote {out}")
