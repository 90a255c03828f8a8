"""What must hold on any model. A test class derives from `Oracles` and provides the fixture `case`."""

from typing import Any, NamedTuple

import pytest
import torch

from tests.generation.plain_arrays import Plain, alone, plain_greedy

STEPS = 6


class Case(NamedTuple):
    generator: Any
    a: str
    b: str  # of another length

    def ids(self, text):
        return [self.generator.model.config.bos_token_id, *self.generator.tokenizer.encode(text)]

    def ours(self, prompt, **options):
        torch.manual_seed(1)
        options = {"max_length": STEPS, "output_token_ids": True, **options}
        return self.generator(prompt.replace("A", self.a).replace("B", self.b), **options).tolist()

    def stock(self, **options):
        ids = torch.tensor([self.ids(self.a)])
        options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": STEPS, "pad_token_id": 0}
        options = {"top_k": 0, **options} if "do_sample" in options else options
        torch.manual_seed(1)
        return self.generator.model.generate(ids, **options)[:, ids.shape[1] :].tolist()

    def variants(self):
        return [alone(self.generator.model, self.ids(text)) for text in (self.a, self.b)]


class Oracles:
    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"do_sample": True},
            {"do_sample": True, "temperature": 1.5, "top_k": 9, "top_p": 0.8, "num_return_sequences": 2},
        ],
    )
    def test_no_operators_equals_generate(self, case, options):
        assert case.ours("A", **options) == case.stock(**options)

    @pytest.mark.parametrize(("operator", "scale"), [("~", 2), (r"~\[2.5]", 3.5)])
    def test_as_opposed_to_equals_guidance(self, case, operator, scale):
        guided = case.stock(guidance_scale=scale, negative_prompt_ids=torch.tensor([case.ids(case.b)]))
        assert case.ours(f"A{operator}B") == guided != case.stock()

    def test_identities(self, case):
        assert case.ours("A~A", do_sample=True) == case.stock(do_sample=True)
        assert case.ours("A&A", do_sample=True) == case.stock(do_sample=True, temperature=0.5)
        assert case.ours("A&B", do_sample=True) == case.ours("B&A", do_sample=True)

    def test_or_without_overlap_is_the_mean(self, case):
        assert case.ours("A|B", overlap_factor=0) == [
            plain_greedy(case.variants(), lambda a, b: Plain(a.p + b.p), STEPS)
        ]

    def test_cached_batches_equal_plain_passes(self, case):
        expected = plain_greedy(case.variants(), lambda a, b: (a | b) ^ ((b & b) / a), 4)
        assert case.ours("A|B^B&B/A", max_length=4) == [expected]

    def test_samples_follow_the_merged_distribution(self, case):
        a, b = (Plain(one([]).double().softmax(-1)) for one in case.variants())
        likely = (a & b).p.topk(5)
        expected = likely.values / likely.values.sum()
        draws = torch.tensor(case.ours("A&B", do_sample=True, top_k=5, num_return_sequences=self.draws, max_length=1))
        counts = (draws == likely.indices).sum(0)
        assert counts.sum() == self.draws
        assert ((counts - self.draws * expected) ** 2 / (self.draws * expected)).sum() < 18.5  # chi-square, 1 in 1000
