"""Putting a prompt's tokens in postfix order. Nothing recurses, so no prompt can exhaust the stack."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from .lexing import LEVELS, Placeholder, Token, tokens
from .prompt_error import PromptError


class Join(NamedTuple):
    """Concatenate the last `parts` values. No parts make an empty operand."""

    parts: int
    offset: int


Instruction = str | Placeholder | Join | Token  # the first two are values, and a token is an operator


@dataclass
class _Group:
    """A group that is still open."""

    offset: int
    operand_offset: int
    parts: int = 0  # of the operand being read
    waiting: list[Token] = field(default_factory=list)  # operators whose right operand is not complete

    def end_operand(self, level: int = 0) -> list[Instruction]:
        """Join the operand's parts, and release the operators that bind at least as tightly as `level`."""
        released: list[Instruction] = [] if self.parts == 1 else [Join(self.parts, self.operand_offset)]
        while self.waiting and LEVELS[self.waiting[-1].symbol] >= level:
            released.append(self.waiting.pop())
        self.parts = 0
        return released


def parse(prompt: str, images: Collection[str] | None, max_depth: int) -> list[Instruction]:
    program: list[Instruction] = []
    groups = [_Group(0, 0)]
    for token in tokens(prompt, images):
        if token.symbol == "{":
            if len(groups) > max_depth:
                cause = f"Groups are nested more than {max_depth} deep"
                raise PromptError(prompt, token.offset, cause, "Remove some braces, or raise max_depth.")
            groups.append(_Group(token.offset, token.offset + 1))
        elif token.symbol == "}":
            if len(groups) == 1:
                raise PromptError(prompt, token.offset, "This } closes no group", r"Add a { before it, or write \}.")
            program += groups.pop().end_operand()
            groups[-1].parts += 1
        elif token.symbol:
            program += groups[-1].end_operand(LEVELS[token.symbol])
            groups[-1].waiting.append(token)
            groups[-1].operand_offset = token.offset + 1
        else:
            program.append(token.content)
            groups[-1].parts += 1
    if len(groups) > 1:
        raise PromptError(prompt, groups[-1].offset, "This { is never closed", r"Add a } after it, or write \{.")
    return program + groups[0].end_operand()
