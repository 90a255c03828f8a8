"""The error that points at a place in a prompt."""

from unicodedata import combining, east_asian_width

REACH = 50  # characters shown on each side of the caret


class PromptError(ValueError):
    """A mistake at `offset` in `prompt`. Its `line` and `column` count from 1."""

    def __init__(self, prompt: str, offset: int, cause: str, remedy: str) -> None:
        super().__init__(prompt, offset, cause, remedy)
        self.cause, self.remedy = cause, remedy
        self.line, self.column = prompt.count("\n", 0, offset) + 1, offset - prompt.rfind("\n", 0, offset)
        self._before, self._after = prompt[offset - self.column + 1 : offset], prompt[offset:].partition("\n")[0]

    def __str__(self) -> str:
        before = _printable("..." * (len(self._before) > REACH) + self._before[-REACH:])
        after = _printable(self._after[:REACH] + "..." * (len(self._after) > REACH))
        caret = " " * sum(map(_width, before)) + "^"
        return f"{self.cause} (line {self.line}, column {self.column}):\n  {before}{after}\n  {caret}\n{self.remedy}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _width(character: str) -> int:
    return 0 if combining(character) else 1 + (east_asian_width(character) in "WF")
