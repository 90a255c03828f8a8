"""An answer belongs to the bytes, the weights and the caller that it came from. The truth is a fresh run."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from leanvlm import Completion, Engine
from leanvlm.evaluation.folder_questions import folder_questions
from leanvlm.runtime.checkpoints import weights_digest
from leanvlm.storage.files import short_digest
from leanvlm.utils.migrations import as_hashed
from tests.toolkit.requesting import asking, batch_command, picture, read_lines, requests, write_lines
from tests.toys import MERGED, Idefics3Toy, assert_close, tokenizer

TOY = Idefics3Toy()


def lora(seed):
    torch.manual_seed(seed)
    return LoraConfig(r=8, lora_alpha=32, init_lora_weights=False, target_modules=r".*\.(k_proj|v_proj)")


def engine_of(model, **options):
    return Engine(model, processor=TOY.processor(tokenizer()), max_new_tokens=6, **options)


def test_the_caches_follow_adapters_and_weights():
    engine, seen = engine_of(model := TOY.lean(MERGED)), []
    changes = [
        lambda: None,
        lambda: model.add_adapter(lora(0), "first"),
        lambda: model.add_adapter(lora(1), "second"),
        lambda: model.set_adapter("first"),
        model.disable_adapters,
        lambda: model.model.connector.modality_projection.proj.weight.data.mul_(-30),
    ]
    for change in changes:
        change()
        seen.append(engine.answer(asking(0)).text)
        assert seen[-1] == engine_of(model).answer(asking(0)).text
    assert len({*seen}) == 4


def test_packed_weights_follow_a_merged_adapter():
    inputs = TOY.inputs(TOY.prompt())

    def logits(model):
        return model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True).logits

    used, fresh = (engine_of(TOY.lean({"method": "none"}), quantize="int8").model for _ in range(2))
    before = logits(used)
    used, fresh = (get_peft_model(one, lora(0)).merge_and_unload() for one in (used, fresh))
    assert_close(logits(used), logits(fresh))
    assert not torch.allclose(before[0], logits(used)[0], atol=0.1)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("pruning", [MERGED, {"method": "none"}], ids=["auto", "none"])
def test_cold_and_warm_logits_are_equal_in_bfloat16(pruning, quantize):
    engine = engine_of(TOY.lean(pruning).bfloat16(), quantize=quantize)

    def logits(question):
        steps = []
        engine.complete([engine.dialogue(asking(0, question))], [Completion(on_scores=steps.append)])
        return torch.cat(steps)

    cold = logits("w20 w21")
    engine.feature_cache.clear()
    logits("w30")
    assert torch.equal(logits("w20 w21"), cold)


def test_a_salt_keeps_callers_apart(monkeypatch):
    engine, calls = engine_of(TOY.lean(MERGED)), []
    encode = engine.model.model.encode_batch
    monkeypatch.setattr(engine.model.model, "encode_batch", lambda *given: calls.append(1) or encode(*given))

    def is_encoded(*salts):
        calls.clear()
        engine.answer_batch([{"messages": asking(0), "cache_salt": salt} for salt in salts])
        return bool(calls)

    assert [is_encoded(salt) for salt in ("a", "a", "b", None, "b")] == [True, False, True, True, False]
    assert is_encoded("a", "c") and not is_encoded("c")


def test_threads_share_an_engine(speller):
    engine, interval = Engine(speller, dtype="float32", max_new_tokens=1), sys.getswitchinterval()
    chats = [[{"role": "user", "content": "ab " * words}] for words in (2, 30)]
    inside, prepare = [], engine.processor.apply_chat_template

    def alone(*arguments, **options):
        inside.extend([1] * options["tokenize"])
        assert len(inside) <= 1
        result = prepare(*arguments, **options)
        del inside[: options["tokenize"]]
        return result

    def texts(number):
        return [reply.text for reply in engine.answer_batch(chats[: 1 + number % 2])]

    engine.processor.apply_chat_template, expected = alone, [texts(0), texts(1)]
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert [*threads.map(texts, range(24))] == expected * 12
    finally:
        sys.setswitchinterval(interval)


def test_a_file_that_changes_during_a_run_fails_alone_and_is_answered_by_the_next(cli, llava, here, monkeypatch):
    write_lines(requests(3))
    complete, saved = Engine.add_request, Path("2.png").read_bytes()

    def changing(*arguments, **options):
        if Path("2.png").read_bytes() == saved:
            picture(7).save("2.png")
        return complete(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "add_request", changing)
        status, _, err = cli(*batch_command(llava, "--batch-size", 1))
    assert (status, err.count("has changed since this run began")) == (1, 1)
    Path("2.png").write_bytes(saved)
    cli(*batch_command(llava))
    cli(*batch_command(llava, out="fresh.jsonl"))
    assert read_lines() == read_lines("fresh.jsonl")


def test_eval_refuses_an_image_that_has_changed(here):
    picture(0).save("a.png")
    (question,) = folder_questions([here], ["w20"])
    picture(1).save("a.png")
    with pytest.raises(ValueError, match="has changed"):
        question.read_image()


def test_a_run_resumes_only_on_the_same_weights_and_adapter(cli, llava, here, monkeypatch):
    monkeypatch.setattr("leanvlm.runtime.checkpoints.SAMPLED", 64)
    folder = shutil.copytree(llava, here / "model")
    write_lines(requests(1))
    cli(*batch_command(folder))
    (adapter := folder / "adapter_model.safetensors").write_bytes(b"other weights")
    assert weights_digest(folder) != weights_digest(llava)
    adapter.unlink()
    weights = load_file(folder / "model.safetensors")
    max(weights.values(), key=torch.numel)[-1, -1] += 1  # which no sample holds
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    status, _, err = cli(*batch_command(folder))
    assert (status, "other settings: weights" in err) == (2, True)


def test_a_file_with_the_earlier_limit_and_digests_resumes(cli, llava, here):
    line = requests(1)[0] | {"max_tokens": 2}
    command = [word for word in batch_command(llava) if word not in ("--max-new-tokens", 4)]
    write_lines([line])
    cli(*command, "--max-new-tokens", 256)
    (stored,) = read_lines()
    del stored["made_from"]["weights"]
    stored["made_from"]["pruning"] = short_digest(as_hashed(stored["made_from"].pop("settings")))
    write_lines([stored | {"format": 1}], "answers.jsonl")
    write_lines([line | {"repetition_penalty": 1}])
    assert json.loads(cli(*command)[1])["earlier"] == 1
