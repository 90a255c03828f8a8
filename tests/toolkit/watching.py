"""Watching a language model from outside, and making it fail."""

from contextlib import contextmanager

from torch.nn.modules.module import register_module_forward_pre_hook


class Passes(list):
    """The rows and the width of each pass through a language model. `on_pass` is called with them first."""

    def on_pass(self, rows, width):
        pass

    @property
    def prefills(self):
        return sum(width > 20 for _, width in self)

    @property
    def steps(self):
        """The rows of each pass that takes one token of each."""
        return [rows for rows, width in self if width == 1]


@contextmanager
def watched_passes():
    passes = Passes()

    def note(module, arguments):
        attention = getattr(module, "self_attn", None)
        if type(module).__name__.endswith("DecoderLayer") and getattr(attention, "layer_idx", None) == 0:
            passes.append(tuple(arguments[0].shape[:2]))
            passes.on_pass(*passes[-1])

    with register_module_forward_pre_hook(note):
        yield passes


def times_by(seconds):
    """In place of `Evaluator.times`: each candidate takes `seconds(candidate)` for every question."""
    return lambda _, candidates, questions: {one.name: [seconds(one)] * len(questions) for one in candidates}


@contextmanager
def saying(engine, text):
    """The model favours the tokens of this text and then its end, one after each pass. For one request at a time."""
    tokenizer = engine.processor.tokenizer
    ids = iter(tokenizer(text, add_special_tokens=False).input_ids)

    def favour(module, arguments, scores):
        scores[..., next(ids, tokenizer.eos_token_id)] += 1000

    with engine.model.lm_head.register_forward_hook(favour):
        yield
