"""Measuring one request from outside the model."""

import json
from collections.abc import Callable, Mapping
from copy import copy
from inspect import signature
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from types import MappingProxyType
from typing import NamedTuple

import torch
from accelerate.hooks import add_hook_to_module
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from transformers import BatchFeature, PreTrainedModel
from transformers.generation import BaseStreamer

from leanvlm.models.common.generation_pruned import LeanGenerateOutput
from leanvlm.models.common.modeling_pruned import ModelInputs, PrunedBackbone, PrunedHead
from leanvlm.models.families import find_family
from leanvlm.models.kernels.int8_linear import Int8Linear
from leanvlm.models.pruning.rows import PROFILER_LABEL
from leanvlm.models.pruning.settings import NoPruning, PruningSettings
from leanvlm.utils.checks import InputError

from ..engine.cache_size import prefill_cache_bytes
from ..runtime.hardware import device_of, devices_of, synchronize, to_model
from ..storage.files import Json

PREFILL_LABEL = "leanvlm::prefill"


class Candidate(NamedTuple):
    """A model, and the settings to call it with. The stock class takes none. `decoding` goes to `generate`."""

    name: str
    model: PrunedHead
    settings: PruningSettings | None = None
    decoding: Mapping[str, object] = MappingProxyType({})
    quantize: str | None = "none"  # for an engine that runs it. None if that takes int8 by default

    @property
    def options(self) -> dict[str, PruningSettings]:
        return {} if self.settings is None else {"pruning": self.settings}


class TokenClock(BaseStreamer):
    """Notes when each new token reaches the host."""

    def __init__(self) -> None:
        self._times: list[float] = []

    @property
    def times(self) -> list[float]:
        return self._times[1:]  # `generate` sends the prompt first

    def put(self, value: Tensor) -> None:
        self._times.append(perf_counter())

    def end(self) -> None:
        """The last token has been noted."""


def stock_twin(model: PrunedHead) -> PrunedHead:
    """transformers' own class on the very same tensors, so that a comparison takes no second copy of the weights.

    For a family that transformers lacks, it is ours with pruning off, which runs the stock encoder and Llama.
    """
    family, config = find_family(model.config.model_type), copy(model.config)
    if family.name == "idefics3" and model.device.type == "meta":
        raise InputError(
            "transformers' own Idefics3, which is compared with, fails if its first module is offloaded. "
            "Keep model.vision_model on the main device in the device map."
        )
    config.pruning = NoPruning()
    with torch.device("meta"):
        twin = (family.stock_model or family.model)(config)
    _share(model, twin)
    twin.generation_config = model.generation_config
    if hasattr(model, "hf_device_map"):
        twin.hf_device_map = model.hf_device_map
    return twin.eval()


def _share(ours: nn.Module, twin: nn.Module) -> None:
    """Linear layers are taken whole, since transformers' quantizers replace them. accelerate places both alike."""
    for name, child in [*twin.named_children()]:
        if isinstance(child, nn.Linear) and not isinstance(ours.get_submodule(name), Int8Linear):
            setattr(twin, name, ours.get_submodule(name))
        else:
            _share(ours.get_submodule(name), child)
    for name, tensor in (*ours.named_parameters(recurse=False), *ours.named_buffers(recurse=False)):
        setattr(twin, name, tensor)
    if placement := getattr(ours, "_hf_hook", None):
        add_hook_to_module(twin, copy(placement))


def weight_bytes(model: PreTrainedModel) -> int:
    """Quantized weights count as they are held, with their scales. Tied ones count once."""
    return sum(map(_held_bytes, {id(one): one for one in model.state_dict(keep_vars=True).values()}.values()))


def _held_bytes(tensor: Tensor) -> int:
    if is_traceable_wrapper_subclass(tensor):
        return sum(_held_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def wait_for(model: PreTrainedModel) -> None:
    for device in devices_of(model):
        synchronize(device)


def _encode(candidate: Candidate, inputs: BatchFeature) -> ModelInputs:
    """Encode the images as `generate` would, and return the inputs that then go to the language model."""
    backbone = candidate.model.model
    if isinstance(backbone, PrunedBackbone):
        rest, media = backbone.separate_media(inputs)
        return rest | {"mm_encoder_outputs": backbone.encode_media(rest, media, candidate.settings or NoPruning())}
    names = signature(backbone.get_image_features).parameters.keys() & inputs.keys()
    images = backbone.get_image_features(**{name: inputs[name] for name in names}, return_dict=True)
    names -= {"image_grid_thw"}  # Qwen-VL's positions come from it
    return {**{name: inputs[name] for name in inputs.keys() - names}, "mm_encoder_outputs": {"image": images}}


def _generate(candidate: Candidate, inputs: ModelInputs, new_tokens: int, **options: object) -> LeanGenerateOutput:
    greedy = {"do_sample": False, "num_beams": 1, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    return candidate.model.generate(**inputs, **candidate.options, **candidate.decoding, **greedy, **options)


@torch.no_grad()
def time_request(candidate: Candidate, prepare: Callable[[], BatchFeature], new_tokens: int) -> dict[str, float]:
    """Seconds for each part of the time to the first token, and for a decoding step."""
    model, clock = candidate.model, TokenClock()
    wait_for(model)
    start = perf_counter()
    inputs = to_model(prepare(), model)
    wait_for(model)
    prepared = perf_counter()
    encoded = _encode(candidate, inputs)
    wait_for(model)
    seen = perf_counter()
    _generate(candidate, encoded, new_tokens, streamer=clock)
    times = {
        "image_processing": prepared - start,
        "tower": seen - prepared,
        "language_model": clock.times[0] - seen,
        "first_token": clock.times[0] - start,
    }
    if new_tokens > 1:
        times["decoding_step"] = (clock.times[-1] - clock.times[0]) / (new_tokens - 1)
    return times


@torch.no_grad()
def profile_request(candidate: Candidate, inputs: BatchFeature) -> Json:
    """What a stopwatch cannot see, from one profiled run up to the first token."""
    model = candidate.model
    options = {"return_dict_in_generate": True} if candidate.settings is None else {"output_pruning": True}
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device_of(model).type == "cuda" else [])]
    inputs = to_model(inputs, model)
    with profile(activities=activities, profile_memory=True) as profiler:
        encoded = _encode(candidate, inputs)
        wait_for(model)
        with record_function(PREFILL_LABEL):
            outputs = _generate(candidate, encoded, 1, use_cache=True, **options)
            wait_for(model)
    events = trace_events(profiler)
    return {
        "keep": outputs["pruning"][0].keep if candidate.settings else 1.0,
        "cache_bytes": prefill_cache_bytes(outputs.cache, 1) * len(outputs.sequences),
        "peak_bytes": peak_bytes(events, device_of(model)),
        "pruning_share": _duration(events, PROFILER_LABEL) / _duration(events, PREFILL_LABEL),
    }


def trace_events(profiler: profile) -> list[Json]:
    with TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(trace))
        return json.loads(trace.read_text(encoding="utf-8"))["traceEvents"]


def _duration(events: list[Json], label: str) -> float:
    """On the host or on the device, whichever took longer."""
    spans = [event for event in events if event.get("name") == label]
    kinds = "user_annotation", "gpu_user_annotation"
    return max(sum(span["dur"] for span in spans if span["cat"] == kind) for kind in kinds)


def peak_bytes(events: list[Json], device: torch.device) -> int | None:
    """The most tensor memory held at once, beyond the weights and inputs. None if the device reports none."""
    changes = sorted((event for event in events if event.get("name") == "[memory]"), key=lambda event: event["ts"])
    sizes = [one["args"]["Bytes"] for one in changes if (one["args"]["Device Type"] == 0) == (device.type == "cpu")]
    return max(accumulate(sizes), default=None)
