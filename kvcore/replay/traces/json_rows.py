"""Rows from JSON: an object a line, objects over several lines, or an array of them."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from itertools import chain

from kvcore.errors import ArgumentError
from kvcore.json_shape import check_shape, has_many_brackets
from kvcore.limits import MAX_LINE
from kvcore.replay.traces.columns import find_columns
from kvcore.replay.traces.errors import TraceError, quoted
from kvcore.replay.traces.row import Row
from kvcore.replay.traces.text import Lines

_REMARKS = ("#", "//", "```")
_NO_GAP = re.compile(r"[^\s,]")


class _Object(dict[str, object]):
    """A JSON object that remembers its pairs, since a dict hides a key that is given twice."""

    def __init__(self, pairs: list[tuple[str, object]]) -> None:
        self.pairs = pairs


_DECODER = json.JSONDecoder(object_pairs_hook=_Object)


def json_rows(number: int, first: str, rest: Lines) -> Iterator[Row]:
    """The rows of a file whose JSON starts with the line `first`, which has that `number`."""
    lines = (
        (number, "\n" if line.lstrip().startswith(_REMARKS) else line)
        for number, line in chain([(number, first)], rest)
    )
    opening = first.strip()
    if opening.startswith("[") or (opening.endswith(("{", "[")) and "}" not in opening):
        yield from _rows_in(_Window(number, (line for _, line in lines)))
    else:
        for number, line in lines:
            yield from _rows_in(_Window(number, iter([line])))


def _rows_in(window: _Window) -> Iterator[Row]:
    """Decodes one request at a time, so that each has a line number even inside an array."""
    in_array = False
    while character := window.peek():
        line = window.line
        if character == ("]" if in_array else "["):
            in_array = not in_array
            window.move_to(window.position + 1)
            continue
        value = window.decode()
        if not isinstance(value, _Object):
            raise TraceError(f"a request must be a JSON object, but this is {quoted(value)}", line)
        columns = find_columns((key for key, _ in value.pairs), line)
        yield Row(line, {column: value.pairs[index][1] for column, index in columns.items()})
    if in_array:
        raise TraceError('the array has no closing "]"; is the file cut short?', window.last_line)


class _Window:
    """The whole lines that the next value lies in. No string or number spans two lines, so a value
    that the window cuts can fail only at its end.

    Attributes:
        line, last_line: That of `position`, and that on which the last thing taken ended.
    """

    def __init__(self, line: int, lines: Iterator[str]) -> None:
        self._lines, self._text, self._has_many_brackets = lines, "", False
        self.position, self.line, self.last_line = 0, line, line

    def peek(self) -> str:
        """Skips to the next value or bracket and gives its first character, if there is one."""
        while (found := _NO_GAP.search(self._text, self.position)) is None:
            self._skip_to(len(self._text))
            if not self._widen():
                return ""
        self._skip_to(found.start())
        return found[0]

    def move_to(self, position: int) -> None:
        self._skip_to(position)
        self.last_line = self.line

    def decode(self) -> object:
        while True:
            try:
                if self._has_many_brackets:
                    check_shape(self._text, self.position)
                value, end = _DECODER.raw_decode(self._text, self.position)
            except json.JSONDecodeError as error:
                if error.pos < len(self._text) or not self._widen():
                    raise self._invalid(error) from None
            except ArgumentError as error:
                raise TraceError(str(error), self.line) from None
            except ValueError:
                raise TraceError("a number has too many digits", self.line) from None
            else:
                self._check_size(end)
                self.move_to(end)
                return value

    def _skip_to(self, position: int) -> None:
        self.line += self._text.count("\n", self.position, position)
        self.position = position

    def _check_size(self, end: int) -> None:
        if end - self.position > MAX_LINE:
            cause = f"the request has more than {MAX_LINE:,} characters; is a bracket missing?"
            raise TraceError(cause, self.line)

    def _widen(self) -> bool:
        """Drops the lines that are done with, and at least doubles what is left to decode."""
        self._check_size(len(self._text))
        left = size = len(self._text) - self.position
        done = self._text.rfind("\n", 0, self.position) + 1
        wider = io.StringIO()
        for line in self._lines:
            size += wider.write(line)
            if size > min(2 * left, MAX_LINE):
                break
        if size == left:
            return False
        self._text, self.position = self._text[done:] + wider.getvalue(), self.position - done
        self._has_many_brackets = has_many_brackets(self._text)
        return True

    def _invalid(self, error: json.JSONDecodeError) -> TraceError:
        text = self._text.rstrip()
        try:  # again, so that the line's end is not blamed for a line that is cut short
            _DECODER.raw_decode(text, self.position)
        except json.JSONDecodeError as stripped:
            error = stripped
        fault = error.msg.removesuffix(" at")
        cause = f"invalid JSON: {fault[0].lower()}{fault[1:]} at column {error.colno}"
        if error.pos >= len(text):
            cause += "; is the line cut short?"
        return TraceError(cause, self.line + text.count("\n", self.position, error.pos))
