"""A matrix product in int8 on a CPU: weights scaled per output channel, activations per token.

Both are first rotated by a Hadamard matrix, as in QuaRot (Ashkboos et al., NeurIPS 2024). That leaves their product as
it is and spreads outliers over their neighbours, so no calibration is needed.
"""

from collections.abc import Callable
from functools import cache, cached_property, reduce
from math import gcd

import torch
from torch import Tensor, nn

from .weight_stamps import WeightStamp

ROTATED = 32  # channels that are rotated together
ACTIVATION_LIMIT, ZERO_POINT = 127, 128
FEW_TOKENS = 32  # up to here, a product waits for its weights and not for the arithmetic
TINY = 1e-30  # the scale of a row of zeros


class Int8Weight:
    """The weights of products that have one input."""

    def __init__(self, *parts: Tensor) -> None:
        weight = torch.cat(parts).detach().float()
        self.stamp, self.rotation = WeightStamp(*parts), hadamard(gcd(weight.shape[1], ROTATED))
        self.values, scales = quantized(rotated(weight, self.rotation), weight_limit())
        self.scales = scales[:, 0]

    def linear(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        """In the dtype of `inputs`."""
        rows = inputs.reshape(-1, inputs.shape[-1])
        values, scales = quantized(rotated(rows, self.rotation.to(rows.dtype)), ACTIVATION_LIMIT)
        if len(rows) <= FEW_TOKENS and has_int_mm():
            product = torch._int_mm(values, self.values.T).mul(self.scales).to(rows.dtype)
        else:
            product = self._packed(values.view(torch.uint8).bitwise_xor_(ZERO_POINT), rows.dtype)
        product = product.mul_(scales) if bias is None else torch.addcmul(bias, product, scales, out=product)
        return product.view(*inputs.shape[:-1], -1)

    @cached_property
    def _packed(self) -> Callable[[Tensor, torch.dtype], Tensor]:
        """oneDNN's product, which scales its own output."""
        zero_points = torch.zeros_like(self.scales, dtype=torch.long)
        weights = torch.ops.onednn.qlinear_prepack(self.values, None), self.scales, zero_points
        multiply = torch.ops.onednn.qlinear_pointwise.default
        # No bias, no quantizing and no activation function.
        return lambda values, dtype: multiply(values, 1.0, ZERO_POINT, *weights, None, 1.0, 0, dtype, "none", [], "")


def rotated(rows: Tensor, rotation: Tensor) -> Tensor:
    return rows.reshape(-1, len(rotation)).mm(rotation).view(rows.shape)


def quantized(rows: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The values and each row's scale. It overwrites `rows`."""
    scales = rows.amax(-1, keepdim=True).maximum(-rows.amin(-1, keepdim=True)).div_(limit).add_(TINY)
    return rows.div_(scales).round_().clamp_(-limit, limit).to(torch.int8), scales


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
        return self.quantized.linear(input.to(working_dtype(input.dtype)), self.bias).to(input.dtype)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"quantized": None}  # packed weights cannot be copied


@cache
def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


@cache
def has_vnni() -> bool:
    """Older torch knows only of AVX-512's."""
    has_short = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("avx_vnni")
    return bool(has_short or torch.cpu._is_vnni_supported())


def weight_limit() -> int:
    """Without VNNI, x86 adds two products in 16 bits, which weights above 64 would overflow."""
    return 127 if has_vnni() else 64


@cache
def has_int_mm() -> bool:
    """Elsewhere `torch._int_mm` is a plain loop. It needs no packing, and a call costs less than oneDNN's."""
    return torch.cpu._is_vnni_supported() and torch.backends.mkldnn.is_available()


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of the values between two products."""
    return dtype if dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported() else torch.float32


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
