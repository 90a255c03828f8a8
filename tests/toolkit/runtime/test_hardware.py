import errno
import mmap
import platform

import pytest
import torch

from leanvlm.runtime.hardware import describe, is_out_of_memory, pick_dtype


@pytest.mark.parametrize(
    ("device", "has_bfloat16", "stored", "expected"),
    [
        ("cpu", True, torch.float16, torch.bfloat16),
        ("cpu", False, torch.bfloat16, torch.float32),
        ("cuda", True, torch.float16, torch.float16),
        ("cuda", True, None, torch.bfloat16),
        ("cuda", False, torch.float16, torch.float16),
        ("cuda", False, torch.bfloat16, torch.float32),
    ],
)
def test_the_fastest_sound_dtype(monkeypatch, choosing_dtypes, device, has_bfloat16, stored, expected):
    capabilities = {"avx512_f": True, "avx512_bf16": has_bfloat16}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16 or including_emulation
    )
    assert pick_dtype(torch.device(device), stored) == expected


@pytest.mark.parametrize(
    ("machine", "has", "expected"),
    [
        ("x86_64", {"avx512_bf16", "onednn"}, torch.bfloat16),
        ("x86_64", {"amx_tile", "onednn"}, torch.bfloat16),
        ("x86_64", {"onednn"}, torch.float32),  # plain AVX-512, on which oneDNN emulates it
        ("aarch64", {"onednn"}, torch.bfloat16),
        ("aarch64", set(), torch.float32),
    ],
)
def test_a_torch_that_does_not_list_the_cpus_capabilities(monkeypatch, choosing_dtypes, machine, has, expected):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: "onednn" in has, raising=False)
    for name in ("avx512_bf16", "amx_tile"):
        monkeypatch.setattr(torch.cpu, f"_is_{name}_supported", lambda name=name: name in has)
    assert pick_dtype(torch.device("cpu"), None) == expected
    assert describe(torch.device("cpu")).startswith(machine)


def test_a_mapping_that_is_too_large_is_a_lack_of_memory():
    with pytest.raises(OSError, match="memory") as caught:
        mmap.mmap(-1, 1 << 60, access=mmap.ACCESS_COPY)
    assert is_out_of_memory(caught.value) and not is_out_of_memory(FileNotFoundError(errno.ENOENT, "No such file"))
