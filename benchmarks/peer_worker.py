"""Answer with llama.cpp or OpenVINO, for peers.py. Each line of stdin is a request, and of stdout a text, as JSON.

It does not import leanvlm, so that it can run in the peer's own environment.
"""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from base64 import b64encode
from collections.abc import Callable
from pathlib import Path

Answer = Callable[[Path, str, int], str]  # of an image, a prompt and the most new tokens


def llama_cpp(arguments: Namespace) -> Answer:
    from llama_cpp import Llama
    from llama_cpp.llama_chat_format import MTMDChatHandler

    threads, handler = len(os.sched_getaffinity(0)), MTMDChatHandler(arguments.mmproj, verbose=False)
    options = {"n_ctx": 2048, "n_threads": threads, "n_threads_batch": threads, "flash_attn": arguments.flash_attn}
    model = Llama(arguments.model, chat_handler=handler, verbose=False, **options)

    def answer(image: Path, prompt: str, tokens: int) -> str:
        url = f"data:image/{image.suffix[1:]};base64,{b64encode(image.read_bytes()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
        reply = model.create_chat_completion([{"role": "user", "content": content}], temperature=0, max_tokens=tokens)
        return reply["choices"][0]["message"]["content"]

    return answer


def openvino(arguments: Namespace) -> Answer:
    from optimum.intel import OVModelForVisualCausalLM
    from PIL import Image
    from transformers import AutoProcessor

    model = OVModelForVisualCausalLM.from_pretrained(arguments.model)
    processor = AutoProcessor.from_pretrained(arguments.model, size={"longest_edge": arguments.longest_edge})

    def answer(image: Path, prompt: str, tokens: int) -> str:
        content = [{"type": "image"}, {"type": "text", "text": prompt}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(image).convert("RGB")], return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=tokens)[0, inputs["input_ids"].shape[1] :]
        return processor.decode(ids, skip_special_tokens=True)

    return answer


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    peers = parser.add_subparsers(required=True)
    gguf, exported = peers.add_parser("llama.cpp"), peers.add_parser("openvino")
    gguf.add_argument("model", help="the language model's GGUF file")
    gguf.add_argument("mmproj", help="the vision encoder's, which also sets the image size")
    gguf.add_argument("--flash-attn", action="store_true")
    gguf.set_defaults(load=llama_cpp)
    exported.add_argument("model", help="a folder from optimum-cli export openvino")
    exported.add_argument("--longest-edge", type=int, default=1024)
    exported.set_defaults(load=openvino)
    arguments = parser.parse_args()
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # the libraries print too
        answer = arguments.load(arguments)
        for image, prompt, tokens in map(json.loads, sys.stdin):
            print(json.dumps(answer(Path(image), prompt, tokens).strip()), file=replies, flush=True)


if __name__ == "__main__":
    main()
