"""Parsing a prompt into its variants and the operations that merge them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, product
from typing import NamedTuple, Self, TypeVar

from ..utils.checks import InputError, require_count
from .defaults import MAX_DEPTH, MAX_VARIANTS
from .lexing import LEVELS, Placeholder, PromptError, Token, tokens

UNCOUNTED = 10**18  # counting stops here, so that it stays quick

Variant = tuple[str | Placeholder, ...]
Item = TypeVar("Item")


class Operation(NamedTuple):
    """Merge the distribution in slot `source` into that in slot `target`. At first, slot i holds variant i's."""

    symbol: str
    target: int
    source: int
    weights: tuple[float, ...] = ()

    @property
    def operator(self) -> str:
        return self.symbol + (f"[{','.join(f'{weight:g}' for weight in self.weights)}]" if self.weights else "")

    def __str__(self) -> str:
        return f"{self.target} {self.operator}= {self.source}"

    def moved(self, shift: int, stride: int = 1) -> Self:
        return self._replace(target=self.target * stride + shift, source=self.source * stride + shift)


@dataclass(frozen=True)
class PromptArray:
    """An expanded prompt. After its `operations`, slot 0 holds the merged distribution."""

    variants: tuple[Variant, ...]
    operations: tuple[Operation, ...] = ()

    @property
    def texts(self) -> list[str]:
        return ["".join(map(str, variant)) for variant in self.variants]

    @property
    def formula(self) -> str:
        """Such as `(0|1)~2`, where numbers stand for variants."""
        terms = [str(slot) for slot in range(len(self.variants))]
        for operation in self.operations:
            terms[operation.target] = f"({terms[operation.target]}{operation.operator}{terms[operation.source]})"
            terms[operation.source] = ""
        return terms[0][1:-1] if self.operations else terms[0]

    def __str__(self) -> str:
        return "\n".join([*(f"{slot}: {text!r}" for slot, text in enumerate(self.texts)), f"formula: {self.formula}"])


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
    """The prompt in postfix order. Nothing recurses, so no prompt can exhaust the stack."""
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


def expand(
    prompt: str, images: Collection[str] | None = None, *, max_variants: int = MAX_VARIANTS, max_depth: int = MAX_DEPTH
) -> PromptArray:
    """The variants of `prompt`, and how to merge them.

    Args:
        images: The names that `<image:NAME>` may use. Without them, placeholders are text.

    Raises:
        PromptError: For a syntax error, an unbound name, or a prompt beyond one of the limits.
    """
    if not isinstance(prompt, str):
        raise InputError(f"The prompt must be one string; got a {type(prompt).__name__}.")
    require_count("max_variants", max_variants)
    require_count("max_depth", max_depth, least=0)
    program = parse(prompt, images, max_depth)
    _require_few_variants(prompt, program, max_variants)
    stack: list[PromptArray] = []
    for instruction in program:
        if isinstance(instruction, Join):
            stack.append(_joined(_pop(stack, instruction.parts)))
        elif isinstance(instruction, Token):
            stack.append(_combined(instruction, *_pop(stack, 2)))
        else:
            stack.append(PromptArray(((instruction,),)))
    return stack[0]


def _pop(stack: list[Item], count: int) -> list[Item]:
    return [stack.pop() for _ in range(count)][::-1]


def _require_few_variants(prompt: str, program: Sequence[Instruction], limit: int) -> None:
    counts: list[int] = []
    offset = None  # of the operator or operand at which the limit is first passed
    for instruction in program:
        count = 1
        if isinstance(instruction, Join):
            for factor in _pop(counts, instruction.parts):
                count = min(count * factor, UNCOUNTED)
        elif isinstance(instruction, Token):
            count = min(sum(_pop(counts, 2)), UNCOUNTED)
        if offset is None and count > limit and isinstance(instruction, Join | Token):
            offset = instruction.offset
        counts.append(count)
    if offset is not None:
        cause = f"The prompt has {'at least ' * (counts[0] == UNCOUNTED)}{counts[0]} variants, and the limit is {limit}"
        remedy = r"Use fewer operators, escape those meant as text (such as \/), or raise max_variants."
        raise PromptError(prompt, offset, cause, remedy)


def _combined(operator: Token, left: PromptArray, right: PromptArray) -> PromptArray:
    shift = len(left.variants)
    last = Operation(operator.symbol, 0, shift, operator.weights)
    operations = (*left.operations, *(one.moved(shift) for one in right.operations), last)
    return PromptArray(left.variants + right.variants, operations)


def _joined(parts: Sequence[PromptArray]) -> PromptArray:
    """The leftmost part varies fastest and merges first."""
    operations: list[Operation] = []
    count = 1
    for part in parts:
        if part.operations:
            operations = [one.moved(count * index) for index in range(len(part.variants)) for one in operations]
            operations += [one.moved(0, stride=count) for one in part.operations]
            count *= len(part.variants)
    choices = product(*(part.variants for part in reversed(parts)))
    return PromptArray(tuple(_tidied(chain(*reversed(choice))) for choice in choices), tuple(operations))


def _tidied(pieces: Iterable[str | Placeholder]) -> Variant:
    """Concatenate adjacent strings."""
    runs = groupby(pieces, type)
    return tuple(piece for kind, run in runs for piece in (["".join(map(str, run))] if kind is str else run))
