import pytest
import torch

from leanvlm.hardware import pick_dtype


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
def test_the_fastest_sound_dtype(monkeypatch, device, has_bfloat16, stored, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": has_bfloat16})
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16 or including_emulation
    )
    assert pick_dtype(torch.device(device), stored) == expected
