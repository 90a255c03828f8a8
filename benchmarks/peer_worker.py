"""Answer with another runtime, for peers.py, documents.py and vllm_plugin.py.

It says when it is ready. Then each line of stdin is a list of requests, and each of stdout their texts, as JSON.
It does not import leanvlm, so that it can run in the peer's own environment.
"""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from base64 import b64encode
from collections.abc import Callable, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

from PIL import Image

Request = tuple[str, str, int]  # an image's path, a prompt and the most new tokens
Answer = Callable[[Sequence[Request]], list[str]]
CONTEXT = 6144


def llama_cpp(arguments: Namespace) -> Answer:
    from llama_cpp import Llama
    from llama_cpp.llama_chat_format import MTMDChatHandler

    threads, handler = len(os.sched_getaffinity(0)), MTMDChatHandler(arguments.mmproj, verbose=False)
    options = {"n_ctx": CONTEXT, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    model = Llama(arguments.model, chat_handler=handler, verbose=False, **options)

    def answer(image: str, prompt: str, tokens: int) -> str:
        url = f"data:image/{Path(image).suffix[1:]};base64,{b64encode(Path(image).read_bytes()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
        reply = model.create_chat_completion([{"role": "user", "content": content}], temperature=0, max_tokens=tokens)
        return reply["choices"][0]["message"]["content"]

    return lambda requests: [*starmap(answer, requests)]


def stock(arguments: Namespace) -> Answer:
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=arguments.dtype)
    return _by_generate(model, arguments.model)


def openvino(arguments: Namespace) -> Answer:
    from optimum.intel import OVModelForVisualCausalLM

    return _by_generate(OVModelForVisualCausalLM.from_pretrained(arguments.model), arguments.model)


def _by_generate(model: Any, name: str) -> Answer:
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(name)

    def answer(image: str, prompt: str, tokens: int) -> str:
        inputs = processor(
            text=_text(processor, prompt), images=[Image.open(image).convert("RGB")], return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, use_cache=True, max_new_tokens=tokens)
        return processor.decode(ids[0, inputs["input_ids"].shape[1] : -1 if ids[0, -1] == end else None])

    end = processor.tokenizer.eos_token_id
    return lambda requests: [*starmap(answer, requests)]


def vllm(arguments: Namespace) -> Answer:
    """It gets all requests at once, and keeps nothing of one call for the next."""
    from transformers import AutoProcessor
    from vllm import LLM, SamplingParams

    memory = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.2, "skip_mm_profiling": True}
    caches = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    model = LLM(arguments.model, dtype=arguments.dtype, enforce_eager=True, max_model_len=CONTEXT, **memory, **caches)
    processor = AutoProcessor.from_pretrained(arguments.model)

    def answer(requests: Sequence[Request]) -> list[str]:
        prompts = [
            {"prompt": _text(processor, prompt), "multi_modal_data": {"image": Image.open(image).convert("RGB")}}
            for image, prompt, _ in requests
        ]
        options = [SamplingParams(temperature=0, max_tokens=one[2], skip_special_tokens=False) for one in requests]
        return [reply.outputs[0].text for reply in model.generate(prompts, options, use_tqdm=False)]

    return answer


def _text(processor: Any, prompt: str) -> str:
    content = [{"type": "image"}, {"type": "text", "text": prompt}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def main() -> None:
    runtimes = {"stock": stock, "llama.cpp": llama_cpp, "openvino": openvino, "vllm": vllm}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=runtimes)
    parser.add_argument("model", help="for llama.cpp a GGUF file, and for openvino a folder from optimum-cli")
    parser.add_argument("--mmproj", help="llama.cpp's file of the vision encoder, which also sets the image size")
    parser.add_argument("--dtype", default="bfloat16", help="of the stock model, in transformers or in vLLM")
    arguments = parser.parse_args()
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # the libraries print too
        answer = runtimes[arguments.runtime](arguments)
        print("[]", file=replies, flush=True)
        for requests in map(json.loads, sys.stdin):
            print(json.dumps(answer(requests)), file=replies, flush=True)


if __name__ == "__main__":
    main()
