"""Time the decoding of long answers with no draft, with the answer's own n-grams, and with the page's text as a draft.

A question's first answer is its draft. The encoder and the prefill are not counted.
"""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

from interleaving import ratio
from second_question import messages

import leanvlm
from leanvlm.cli.terminal import markdown_table
from leanvlm.evaluation.questions import Question, read_questions, spread_sample
from leanvlm.runtime.hardware import describe, device_of, dtype_name
from leanvlm.storage.files import Json

PLAIN = "no draft"


def ways(question: Question) -> dict[str, Json]:
    return {
        PLAIN: {},
        "n-grams": {"draft": ""},
        "n-grams and the text": {"draft": question.answers[0]},
    }


def decode(engine: leanvlm.Engine, question: Question, options: Json) -> tuple[float, Sequence[int]]:
    """The seconds per token, and the tokens."""
    completion = leanvlm.Completion(leanvlm.RequestOptions(**options))
    (reply,) = engine.complete([engine.dialogue(messages(question.image, question.prompt))], [completion])
    return (perf_counter() - (completion.first_token_time or 0)) / reply.new_tokens, reply.token_ids


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-docling-258M")
    parser.add_argument("--sample", type=int, default=3, help="how many questions")
    parser.add_argument("--max-new-tokens", type=int, default=1500)
    arguments = parser.parse_args()
    engine = leanvlm.Engine(arguments.model, {"method": "none"}, max_new_tokens=arguments.max_new_tokens)
    rounds = []
    for turn, question in enumerate(spread_sample(read_questions([arguments.questions]), arguments.sample)):
        engine.answer(messages(question.image, question.prompt), max_new_tokens=4)  # the others reuse its prefill
        order = [*ways(question).items()][:: -1 if turn % 2 else 1]
        rounds.append({name: decode(engine, question, options) for name, options in order})
    rows, plain = [], [one[PLAIN][0] for one in rounds]
    for name in rounds[0]:
        seconds, same = [one[name][0] for one in rounds], sum(one[name][1] == one[PLAIN][1] for one in rounds)
        rows.append(
            [name, f"{1000 * sum(seconds) / len(rounds):.1f}", ratio(plain, seconds, 2, "x"), f"{same}/{len(rounds)}"]
        )
    print(f"{describe(device_of(engine.model))}; {dtype_name(engine.dtype)}\n")
    print(markdown_table(["", "ms per token", "Speed-up", "Same tokens"], rows))


if __name__ == "__main__":
    main()
