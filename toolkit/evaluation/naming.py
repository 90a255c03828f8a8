"""Short names for settings, as tables show them."""

from collections.abc import Iterable
from typing import Any

from ..models.pruning.settings import PruningSettings

BARE = ("keep", "retained_tokens")  # budgets, whose value alone is plain enough


def named_settings(config: Any, settings: Iterable[PruningSettings]) -> dict[str, PruningSettings]:
    """Each is named by its method, its budget, and whatever else differs from the method's defaults on this model."""
    return {_name(config, one): one for one in settings}


def _name(config: Any, settings: PruningSettings) -> str:
    values, usual = settings.to_dict(), type(settings)().for_model(config.tiled).to_dict()
    tower, usual_tower = values.pop("tower") or {}, usual["tower"] or {}
    is_usual_auto = settings.method == "auto" and all(values[name] == usual[name] for name in BARE)
    words = [settings.method, *(str(values[name]) for name in BARE if values.get(name) and not is_usual_auto)]
    changed = {name: value for name, value in values.items() if name not in BARE and value != usual[name]}
    if tower != usual_tower or "tiles" in values:
        changed |= {name: value for name, value in tower.items() if value}
    words += [name if value is True else f"{name}={value}".replace(" ", "") for name, value in changed.items()]
    return " ".join(words)
