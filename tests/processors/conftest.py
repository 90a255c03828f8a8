from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Siglip2ImageProcessorPil

from leanvlm import MegrezOProcessor, SmallVLMProcessor
from leanvlm.conversions.assembly import CHAT_TEMPLATE
from tests import plain_megrezo


@pytest.fixture
def make_processor():
    """Ids: pad 0, `a` 2, `b` 3, `c` 4, the image token 5."""

    def make(patches=16, chat=False):
        backend = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "a": 2, "b": 3, "c": 4}, "<unk>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>")
        images = Siglip2ImageProcessorPil(max_num_patches=patches)
        if not chat:
            return SmallVLMProcessor(tokenizer, images)
        tokenizer.add_special_tokens({"extra_special_tokens": ["<|image_pad|>", "<|im_start|>", "<|im_end|>"]})
        return SmallVLMProcessor(tokenizer, images, CHAT_TEMPLATE)

    return make


@pytest.fixture
def processor(make_processor):
    return make_processor()


@pytest.fixture
def chatty(make_processor):
    """With ChatML: a turn opens with 6 and 1, the unknown role, and closes with 7."""
    return make_processor(chat=True)


@pytest.fixture
def megrez():
    return MegrezOProcessor(tokenizer=plain_megrezo.tokenizer())


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path` on this machine. Gives its address and the list of paths that were asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as running:
        Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()
