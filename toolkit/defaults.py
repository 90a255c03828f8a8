"""The defaults and choices that `--help` shows, which it must read without importing torch."""

BATCH_SIZE = 16  # a step reads the weights once for all rows
SERVER_BATCH_SIZE = 8  # there, each caller also waits for the others' tokens
NEW_TOKENS = 4096  # a dense page, with its markup
USUAL_LIMIT = f"default: what the context allows, up to {NEW_TOKENS}"
QUEUE_LENGTH, BODY_BYTES = 64, 32 << 20  # of the server
DEFAULT_QUESTION = "What does this picture show?"
DTYPE_NAMES = ("float32", "float16", "bfloat16")
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")

# These repeat what is defined in modules that need torch. tests/toolkit/test_start_up.py compares them.
METHOD_NAMES = (
    "none", "auto", "sparsevlm", "fastv", "pyramiddrop", "visionzip", "dart", "divprune", "random", "downscale",
    "pixelprune",
)  # fmt: skip
SHAPE_NAMES = (
    "llava-1.5-7b", "llava-1.5-narrow", "llava-1.5-tiny", "megrez-3b", "smolvlm-256m", "smolvlm-tiny", "qwen3-vl-2b",
    "qwen3-vl-tiny",
)  # fmt: skip
QUANTIZATIONS = ("none", "int8")
LIMITS = {"images": 64, "audio_seconds": 7200, "video_seconds": 7200}
FRAMES = 16
CACHE_BYTES = 512 << 20
DOCUMENT_SUFFIXES = (".md", ".html", ".json")  # of an --out that gets whole documents
