"""Pruning settings as flags and stored runs choose them, and as short names in tables."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from leanvlm.conversions.loading import is_converted
from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.pruning.methods import read_settings
from leanvlm.models.pruning.settings import Fields, PruningSettings
from leanvlm.utils.checks import InputError

from .settings_file import read_pruning

BUDGETS = ("keep", "retained_tokens")
WITHOUT_BUDGET = ("none", "downscale", "pixelprune")
NAMED_FIRST = ("as_published", "heads", "last_token_rates", "use_preset")  # stored timings are found by their names
FILLED_BY_AUTO = ("tower", "keep", "retained_tokens", "renumber_positions")


@dataclass(frozen=True)
class PruningChoice:
    methods: Sequence[str] = ()
    sources: Sequence[str] = ()  # settings files, or JSON objects
    budgets: Sequence[Fields] = ()  # each has one of `BUDGETS`
    pruning_loc: Sequence[int] | None = None
    extras: Fields = field(default_factory=dict)  # further fields, for `one`

    @property
    def files(self) -> list[str]:
        return [source for source in self.sources if not source.lstrip().startswith("{")]

    def one(self, config: PrunedConfigMixin) -> PruningSettings:
        """The source's or the config's settings, changed by the rest."""
        stored = self._read(config, self.sources[0]) if self.sources else self._own(config)
        settings = self._changed(config, stored, next(iter(self.methods), None), next(iter(self.budgets), {}))
        return config.pruning_settings(replace(settings, **self.extras))

    def _own(self, config: PrunedConfigMixin) -> PruningSettings:
        """On a stock model, a budget means what it means in a dict that names no method."""
        takes_budget = (self.budgets or self.pruning_loc) and not is_converted(config)
        own = read_settings(config.pruning)
        return config.read_pruning({}) if takes_budget and own.method == "auto" else own

    def several(self, config: PrunedConfigMixin) -> list[PruningSettings]:
        """Each source as it is, then each method at each budget. Empty if nothing is named."""
        settings = [config.pruning_settings(self._read(config, one)) for one in self.sources]
        own = self._own(config)
        methods: Sequence[str | None] = self.methods or ((None,) if self.budgets or self.pruning_loc else ())
        for method in methods:
            if method in ("auto", *WITHOUT_BUDGET) and len(self.methods) > 1:
                settings.append(config.pruning_settings({"method": method}))
            else:
                settings += [self._changed(config, own, method, budget) for budget in self.budgets or [{}]]
        return settings

    def _read(self, config: PrunedConfigMixin, source: str) -> PruningSettings:
        try:
            return read_pruning(source) if source in self.files else config.read_pruning(json.loads(source))
        except json.JSONDecodeError as error:
            raise InputError(f"""--pruning is not valid JSON ({error}). Write '{{"method": "auto"}}'.""") from error

    def _changed(
        self, config: PrunedConfigMixin, stored: PruningSettings, method: str | None, budget: Fields
    ) -> PruningSettings:
        changes = budget | ({} if self.pruning_loc is None else {"pruning_loc": self.pruning_loc})
        values = {name: value for name, value in stored.to_dict().items() if not (budget and name in BUDGETS)}
        if method not in (None, stored.method) or (method == "none" and not changes):
            values = {"method": method}
        elif stored.method in WITHOUT_BUDGET and changes and method is None:
            values = {"tower": stored.tower, "skip_blank": stored.skip_blank}
        return config.pruning_settings(values | changes)


def resumed_settings(config: PrunedConfigMixin, stored: Fields | None, asked: PruningSettings) -> PruningSettings:
    """The `stored` ones, if they differ from `asked` only where that follows today's default. Otherwise `asked`."""
    if not isinstance(stored, dict) or stored.get("method") != asked.method:
        return asked
    begun, usual = config.read_pruning(stored), config.pruning_settings({"method": asked.method})
    may_change = ("use_preset", *asked.published_flags, *(FILLED_BY_AUTO if asked.method == "auto" else ()))
    left_open = {name for name in may_change if getattr(asked, name, None) == getattr(usual, name, None)}
    differing = {name for name, value in vars(asked).items() if getattr(begun, name) != value}
    return config.pruning_settings(begun) if differing <= left_open else asked


def named_settings(config: PrunedConfigMixin, settings: Iterable[PruningSettings]) -> dict[str, PruningSettings]:
    """Each is named by its method, its budget, and whatever else differs from the method's defaults on this model."""
    return {_name(config, one): one for one in settings}


def _name(config: PrunedConfigMixin, settings: PruningSettings) -> str:
    default = type(settings)().for_family(config.traits)
    default = default.with_flags_filled(refused=["renumber_positions"] * config.uses_mrope)
    values, usual = settings.to_dict(), default.to_dict()
    values = {name: values[name] for name in NAMED_FIRST if name in values} | values
    tower, usual_tower = values.pop("tower") or {}, usual["tower"] or {}
    is_usual_auto = settings.method == "auto" and all(values[name] == usual[name] for name in BUDGETS)
    words = [settings.method, *(str(values[name]) for name in BUDGETS if values.get(name) and not is_usual_auto)]
    changed = {name: value for name, value in values.items() if name not in BUDGETS and value != usual[name]}
    if tower != usual_tower or "tiles" in values:
        changed |= {name: value for name, value in tower.items() if value}
    words += [name if value is True else f"{name}={value}".replace(" ", "") for name, value in changed.items()]
    return " ".join(words)
