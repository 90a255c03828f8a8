"""Importing OpenVINO without its converter, which reports usage as soon as it is imported."""

import sys

CONVERTER = "openvino.tools.ovc"

# `openvino` goes on without the converter if that cannot be imported. Whoever imports it by name later still gets it.
hidden = {} if CONVERTER in sys.modules else {CONVERTER: None}
sys.modules.update(hidden)  # type: ignore[arg-type]
try:
    import openvino as ov
    import openvino.opset13 as ops
    from openvino.op import _PagedAttentionExtension as PagedAttention
finally:
    for name in hidden:
        del sys.modules[name]

__all__ = ["PagedAttention", "ops", "ov"]
