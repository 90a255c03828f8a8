"""Which kernels run a request: torch's, int8, OpenVINO's graphs or the compiler's."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from time import perf_counter

import torch
from transformers import BatchFeature, CompileConfig

from leanvlm.conversions.hub_source import Source
from leanvlm.models.common.compiling import compile_obstacle, graphs_of
from leanvlm.models.common.configuration_pruned import PrunedConfigMixin
from leanvlm.models.common.modeling_pruned import PrunedHead
from leanvlm.models.kernels.int8 import is_int8, with_int8
from leanvlm.models.kernels.runtime import Runtime
from leanvlm.models.kernels.weight_stamps import model_stamp
from leanvlm.models.pruning.auto_recipe import LOSSLESS
from leanvlm.models.pruning.settings import PruningSettings
from leanvlm.utils.checks import InputError

from ..runtime.loader import Loader
from .decoders import Decoder, TorchDecoder, has_own_kernels
from .exact_decoder import ExactDecoder
from .generating import is_pruned_class
from .graph_decoder import LONG_ANSWER, GraphDecoder, gains_by_compiling
from .locking import in_turn
from .request import EngineRequest
from .steps import has_stages


class KernelChoice:
    """The part of the engine that holds the weights, and all that is built from them."""

    config: PrunedConfigMixin
    source: Source
    device: torch.device
    dtype: torch.dtype
    pruning: PruningSettings
    _may_use_runtime = _may_quantize = False

    def __init__(self, loader: Loader, compile: bool | CompileConfig | None) -> None:
        if not isinstance(compile, bool | CompileConfig | None):
            raise InputError(f"compile is True, False or a transformers.CompileConfig; got {compile!r:.80}.")
        if compile and loader.quantize:
            raise InputError("int8 has kernels of its own, which do not compile. Leave out compile or quantize.")
        self.loader, self.compile = loader, compile
        self._graph_decoder: GraphDecoder | None = None
        self._built_for: Hashable = None  # the stamp of the runtimes' weights
        self._runtimes: dict[bool, Runtime[PrunedHead]] = {}  # by whether it is in int8

    @cached_property
    def model(self) -> PrunedHead:
        return self.loader.load(self.source, self.dtype, self.pruning)

    @in_turn
    def load(self) -> PrunedHead:
        """Read the weights and build the graphs that the engine's own settings need, if that is still to do."""
        runtime, start = self.runtime_for(self.pruning), perf_counter()
        runtime.build(encoder=self.pruning.tower is not None, decoder=not self.pruning.drops_tokens)
        self.loader.seconds += perf_counter() - start
        return self.model

    def quantize_for(self, settings: PruningSettings) -> str | None:
        """Unless told, int8 only where it is known to keep the score, and the encoder is not the stock one."""
        if self.loader.is_quantize_given:
            return self.loader.quantize
        return "int8" if self._may_quantize and settings.tower is not None and not self.compile else None

    def is_stock(self, settings: PruningSettings) -> bool:
        """Whether such a request must get the stock model's own tokens."""
        return settings.method == "none" and not settings.prunes and not self.quantize_for(settings)

    def allows_exact_steps(self, settings: PruningSettings) -> bool:
        return self._may_use_runtime and not (self.is_stock(settings) or self.compile or self.quantize_for(settings))

    @in_turn
    def runtime_for(self, settings: PruningSettings) -> Runtime[PrunedHead]:
        """What encodes and decodes such a request. It follows changes to `model`."""
        self._forget_stamp()
        return self._runtime_for(settings)

    @cached_property
    def _stamp(self) -> Hashable:
        """It takes as long as a decoding step, so a request takes it at most once."""
        return model_stamp(self.model)

    def _forget_stamp(self) -> None:
        vars(self).pop("_stamp", None)

    def _runtime_for(self, settings: PruningSettings) -> Runtime[PrunedHead]:
        takes_int8 = is_int8(self.model) or bool(not self.loader.is_quantize_given and self.quantize_for(settings))
        if not takes_int8 and not self.allows_exact_steps(settings):
            return Runtime(self.model)
        if self._stamp != self._built_for:
            self._built_for, self._runtimes = self._stamp, {}
        if takes_int8 not in self._runtimes:
            runtime = Runtime(with_int8(self.model) if takes_int8 else self.model)
            self._runtimes[takes_int8] = runtime if runtime.is_used else Runtime(self.model)
        return self._runtimes[takes_int8]

    def _with_fast_encoder(self, settings: PruningSettings) -> PruningSettings:
        """A recipe has no `tower` if `generate` can lose a page to mere rounding. The engine guards against that."""
        if self.device.type == "cpu" and self.config.tiled and settings.method == "auto" and settings.tower is None:
            return replace(settings, tower=LOSSLESS)
        return settings

    def _decoder_for(self, settings: PruningSettings, inputs: BatchFeature) -> Decoder:
        """For a request that is not compiled."""
        runtime = self._runtime_for(settings)
        plain = TorchDecoder(self.model, not has_own_kernels(self.model, settings))
        if has_stages(self.model, settings, inputs):
            return plain
        if self.allows_exact_steps(settings) and runtime.has_exact_steps:
            return ExactDecoder(plain, runtime)
        return runtime.decoder or plain

    def _decoder_with_graphs(self, request: EngineRequest) -> GraphDecoder | None:
        """Only a limit that the caller gives is a sign of an answer long enough to compile for."""
        limit = request.completion.options.max_new_tokens or request.options.get("max_new_tokens") or 0
        is_worthwhile = self.compile is None and limit >= LONG_ANSWER and gains_by_compiling(self.device)
        if not (self.compile or is_worthwhile) or not is_pruned_class(self.model):
            return None
        if cause := compile_obstacle(self.model):
            if self.compile:
                warnings.warn(f"The model runs uncompiled, since {cause}.", stacklevel=2)
            return None
        graphs = graphs_of(self.model, self.compile if isinstance(self.compile, CompileConfig) else CompileConfig())
        if (own := self._graph_decoder) is None or own.graphs is not graphs or own.model is not self.model:
            self._graph_decoder = GraphDecoder(self.model, graphs)
        return self._graph_decoder
