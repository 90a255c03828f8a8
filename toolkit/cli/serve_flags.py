"""The flags of `serve`."""

from argparse import ArgumentParser, ArgumentTypeError

from ..defaults import BODY_BYTES, CACHE_BYTES, FRAMES, QUEUE_LENGTH, SERVER_BATCH_SIZE, USUAL_LIMIT
from .options import (
    add_adapter_flag,
    add_compile_flag,
    add_count,
    add_limit_flags,
    add_loading_flags,
    add_max_pixels_flag,
    add_model_flag,
    add_pruning_flags,
    add_quantize_flag,
    whole_number,
)

KEY_VARIABLE = "LEANVLM_API_KEY"


def add_serve_flags(parser: ArgumentParser) -> None:
    """Serve a model over HTTP, with OpenAI's chat API."""
    add_model_flag(parser)
    add_adapter_flag(parser)
    parser.add_argument("--served-model-name", metavar="NAME", help="the name that requests give (default: --model)")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s, which only this machine reaches")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help=f"what callers must send (default: ${KEY_VARIABLE}, or none)")
    parser.add_argument("--allow-urls", action="store_true", help="fetch media from public http or https addresses")
    add_count(parser, "--max-new-tokens", meaning=f"for a request that gives no limit; {USUAL_LIMIT}")
    add_count(parser, "--frames", FRAMES, "of each video")
    add_count(parser, "--batch-size", SERVER_BATCH_SIZE, "requests that run together")
    add_count(parser, "--max-queue", QUEUE_LENGTH, "requests that wait or run; more get status 429")
    add_count(parser, "--max-body-bytes", BODY_BYTES, "of a request, and of its downloads; more get status 413")
    meaning = "of the feature cache; 0 turns it off (default: %(default)s)"
    parser.add_argument("--cache-bytes", type=whole_number, default=CACHE_BYTES, metavar="N", help=meaning)
    add_max_pixels_flag(parser)
    add_loading_flags(parser)
    add_quantize_flag(parser)
    add_compile_flag(parser, "on an accelerator")
    add_pruning_flags(parser)
    add_limit_flags(parser)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise ArgumentTypeError(f"must be a whole number from 0 to 65535; got {text!r}")
    return int(text)
