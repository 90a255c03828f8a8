"""The real SmolLM2-135M-Instruct, joined to a toy tower."""

import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer

import leanvlm
from tests.conversions.test_assembly import save_tower

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_an_assembled_model_still_speaks_and_labels_its_answers(tmp_path):
    save_tower(tmp_path / "tower")
    out = leanvlm.assemble(tmp_path / "tower", SMOLLM2, tmp_path / "out")
    model, processor = leanvlm.load(out, dtype=torch.float32), AutoProcessor.from_pretrained(out)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chat, **options)
    theirs = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(chat, **options)
    assert torch.equal(inputs["input_ids"], theirs["input_ids"])
    stock = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    torch.testing.assert_close(model(**inputs).logits[..., :-1], stock(**theirs).logits, atol=1e-3, rtol=1e-4)
    assert processor.decode(model.generate(**inputs, max_new_tokens=20)[0]).endswith("Paris.<|im_end|>")

    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Où ça?"}]}
    sample = {"messages": [question, {"role": "assistant", "content": "Là-bas 🙂"}], "images": Image.new("L", (9, 9))}
    (labels,) = leanvlm.SmallVLMCollator(processor)([sample])["labels"]
    assert processor.decode(labels[labels != -100]) == "Là-bas 🙂<|im_end|>"
    assert SMOLLM2 in (out / "README.md").read_text()
