"""A matrix product in int8 on a CPU: weights scaled per output channel, activations per token.

Both are first rotated by a Hadamard matrix, as in QuaRot (Ashkboos et al., NeurIPS 2024). That leaves their product as
it is and spreads outliers over their neighbours, so no calibration is needed.
"""

import warnings
from collections.abc import Callable
from functools import cache, cached_property, reduce
from math import gcd

import torch
from torch import Tensor, nn

from .weight_stamps import WeightStamp

ROTATED = 32  # channels that are rotated together
WEIGHT_LIMIT = 64  # without VNNI, x86 adds two products in 16 bits, which larger weights would overflow
ACTIVATION_LIMIT, ZERO_POINT = 127, 128
FEW_TOKENS = 32  # up to here, a call of oneDNN costs more than its product
TINY = 1e-30  # the scale of a row of zeros


class Int8Weight:
    """The weights of products that have one input. It packs itself for a kernel when that is first used."""

    def __init__(self, *parts: Tensor) -> None:
        weight = torch.cat(parts)
        self.stamp, self.block = WeightStamp(*parts), gcd(weight.shape[1], ROTATED)
        self.rotation = hadamard(self.block)
        self.values, scales = _quantized(self._rotated(weight.detach().float()), WEIGHT_LIMIT)
        self.scales, self.zero_points = scales[:, 0], torch.zeros_like(scales[:, 0], dtype=torch.long)

    def _rotated(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, self.block).mm(self.rotation).view_as(rows)

    def linear(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        """Of float32 inputs. A decoding step takes as long as it has operations, so it gets the fewest."""
        rotated, tokens = self._rotated(inputs), inputs.numel() // inputs.shape[-1]
        if tokens > FEW_TOKENS or self._fbgemm is None:
            values, scales = _quantized(rotated, ACTIVATION_LIMIT)
            product = self._onednn(values.view(torch.uint8).bitwise_xor_(ZERO_POINT)).mul_(scales)
        elif tokens > 1:  # FBGEMM takes one scale for all
            scales = torch.linalg.vector_norm(rotated, torch.inf, -1, keepdim=True).add_(TINY)
            product = self._fbgemm(rotated.div_(scales)).mul_(scales)
        else:
            product = self._fbgemm(rotated)
        return product if bias is None else product.add_(bias)

    @cached_property
    def _onednn(self) -> Callable[[Tensor], Tensor]:
        weights = torch.ops.onednn.qlinear_prepack(self.values, None), self.scales, self.zero_points
        # No bias, no quantizing and no activation function.
        output: tuple[object, ...] = None, 1.0, 0, torch.float32, "none", [], ""
        return lambda values: torch.ops.onednn.qlinear_pointwise.default(values, 1.0, ZERO_POINT, *weights, *output)

    @cached_property
    def _fbgemm(self) -> Callable[[Tensor], Tensor] | None:
        """None where it fails: it is deprecated, and some builds for Arm name it but lack it."""
        if not has_fbgemm():
            return None
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                scales = self.scales.double()
                weight = torch._make_per_channel_quantized_tensor(self.values, scales, self.zero_points, 0)
            packed, multiply = torch.ops.quantized.linear_prepack(weight, None), torch.ops.quantized.linear_dynamic.op
            multiply(self.values[:1].float(), packed)
        except (AttributeError, RuntimeError):
            return None
        return lambda values: multiply(values, packed)


def _quantized(rows: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The values and each row's scale. It overwrites `rows`."""
    scales = rows.amax(-1, keepdim=True).maximum(-rows.amin(-1, keepdim=True)).div_(limit).add_(TINY)
    return rows.div_(scales).round_().to(torch.int8), scales


class Int8Linear(nn.Linear):
    """Has the parameters of `linear`, which are what is saved. Gradients and other devices use them as they are."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight, self.bias, self.training = linear.weight, linear.bias, linear.training
        self.quantized: Int8Weight | None = None

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        needs_gradient = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
        if needs_gradient or not input.is_cpu or not input.numel() or torch.compiler.is_compiling():
            return super().forward(input)
        if input.dtype == torch.bfloat16 and input.numel() > FEW_TOKENS * self.in_features and has_amx():
            return super().forward(input)  # sooner done than the quantizing of the input
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self.forward(input)
        if self.quantized is None or not self.quantized.stamp.holds_for(weight):
            self.quantized = Int8Weight(weight)
        if input.dtype == torch.float32:
            return self.quantized.linear(input, self.bias)
        return self.quantized.linear(input.float(), self.bias).to(input.dtype)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"quantized": None}  # packed weights cannot be copied


@cache
def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def has_fbgemm() -> bool:
    return torch.backends.quantized.engine in ("x86", "fbgemm")


def hadamard(size: int) -> Tensor:
    """The orthogonal one. `size` is a power of two."""
    factors = [torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device="cpu")] * (size.bit_length() - 1)
    return reduce(torch.kron, factors, torch.full((1, 1), size**-0.5, dtype=torch.float32, device="cpu"))


def has_kernels() -> bool:
    weight = torch.eye(ROTATED, dtype=torch.float32, device="cpu")
    try:
        inputs = weight.repeat(2, 1)
        return torch.allclose(Int8Weight(weight).linear(inputs, None), inputs, atol=0.01)
    except (AttributeError, RuntimeError):
        return False
