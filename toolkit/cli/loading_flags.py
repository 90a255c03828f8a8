"""What the shared flags select: a source, a loader, pruning settings, limits and an engine."""

from argparse import Namespace
from dataclasses import asdict
from typing import Any

from leanvlm.conversions.adapters import Adapter, base_and_adapter
from leanvlm.conversions.hub_source import Source
from leanvlm.conversions.loading import load_config
from leanvlm.models.pruning.auto_recipe import lacks_evidence
from leanvlm.models.pruning.methods import Pruning
from leanvlm.models.pruning.settings import PruningSettings
from leanvlm.processors.media.input_limits import DEFAULT_LIMITS, Limits
from leanvlm.utils.checks import InputError

from ..engine.engine import Engine
from ..runtime.loader import SPEED_OPTIONS, STRATEGIES, Loader, at_revision
from ..runtime.processes import ALONE, ProcessGroup
from ..runtime.pruning_choice import BUDGETS, PruningChoice
from .terminal import say


def chosen_source(arguments: Namespace) -> Source:
    return _base_and_adapter(arguments)[0]


def _base_and_adapter(arguments: Namespace) -> tuple[Source, Adapter | None]:
    """Only a command that has `--adapter` takes an adapter's folder as its model."""
    if "adapter" not in arguments:
        return at_revision(arguments.model, arguments.revision), None
    return base_and_adapter(at_revision(arguments.model, arguments.revision), arguments.adapter)


def chosen_loader(arguments: Namespace, processes: ProcessGroup = ALONE) -> Loader:
    """Flags that do not go together are refused."""
    placement = arguments.device_map
    if arguments.max_memory and placement not in STRATEGIES:
        raise InputError("--max-memory is for a map that is worked out. Add --device-map auto, or leave it out.")
    if placement is None and arguments.offload_folder:
        raise InputError("--offload-folder is for a map that names the disk. Add --device-map, or leave it out.")
    if placement is not None and arguments.device != "auto":
        raise InputError("--device and --device-map both say where the model goes. Give one of them.")
    if placement is not None and processes.size > 1:
        raise InputError(
            "--device-map spreads one model over the devices, and the launcher starts a model on each. "
            "Leave out the flag, or run the command without the launcher."
        )
    options = {name: getattr(arguments, name) or None for name in (*SPEED_OPTIONS, "offload_folder")}
    quantize = vars(arguments).get("quantize")
    adapter = _base_and_adapter(arguments)[1] if "adapter" in arguments else None
    return Loader(arguments.device, arguments.dtype, processes, quantize=quantize, adapter=adapter, **options)


def chosen_engine(arguments: Namespace, processes: ProcessGroup = ALONE, pruning: Pruning | None = None) -> Engine:
    """Its weights are read when they are first needed."""
    keys = "max_new_tokens", "frames", "allow_urls", "max_pixels"
    named = {key: value for key in keys if (value := vars(arguments).get(key))}
    named["compile"] = vars(arguments).get("compile")
    source, loader = chosen_source(arguments), chosen_loader(arguments, processes)
    if pruning is None:
        pruning = pruning_choice(arguments).one(load_config(source))
    return Engine(source, pruning, limits=chosen_limits(arguments), lazy=True, loader=loader, **named)


def advise_tuning(settings: PruningSettings) -> None:
    if lacks_evidence(settings):
        say(
            "No recipe has evidence for this checkpoint, so auto takes only the savings that lose nothing. "
            "For more, run leanvlm tune on some of your own questions."
        )


def advise_on(engine: Engine) -> None:
    """Where int8 has evidence, that is the checkpoint's recipe."""
    if not (engine.config.keeps_score_in_int8 and engine.quantize_for(engine.pruning)):
        advise_tuning(engine.pruning)


def pruning_choice(arguments: Namespace) -> PruningChoice:
    def listed(name: str) -> list[Any]:
        value = getattr(arguments, name, None)
        return [] if value is None else value if isinstance(value, list) else [value]

    budgets = [{name: value} for name in BUDGETS for value in listed(name)]
    extras = {name: value for name in ("audio_keep", "skip_blank") for value in listed(name)}
    return PruningChoice(listed("method"), listed("pruning"), budgets, arguments.pruning_loc, extras)


def chosen_limits(arguments: Namespace) -> Limits:
    given = {name: getattr(arguments, f"max_{name}", None) for name in asdict(DEFAULT_LIMITS)}
    return Limits(**{name: value for name, value in given.items() if value is not None})
