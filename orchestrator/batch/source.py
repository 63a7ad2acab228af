"""The input file. It is read through once to be known, and again as the job goes."""

import codecs
import hashlib
import io
import json
import os
import zlib
from array import array
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from orchestrator.batch.files import BatchError, explained, open_regular
from orchestrator.batch.lines import LINE_LENGTH, BadLine, Line, RequestLine, parse_line

# One bad byte spoils only its own line. The built-in handlers hide it, or know only UTF-8.
_MARK = "sliceway-mark"
codecs.register_error(_MARK, lambda error: ("\udc80", error.end))
# With a BOM, which joined files have in their middle, and the end-of-file mark of DOS.
_PADDING = " \t\n\ufeff\x1a"


@dataclass
class Survey:
    """Blank lines have a number, but count nowhere else."""

    digest: str = ""  # Of the lines and their numbers, however the file is encoded.
    checksums: "array[int]" = field(default_factory=lambda: array("I"))
    # By line number: the choices that it asks for, 0 for a bad line, -1 for no line.
    choices: "array[int]" = field(default_factory=lambda: array("h"))
    repeats: dict[int, int] = field(default_factory=dict)  # The line that had the custom_id first.
    models: dict[str | None, None] = field(default_factory=dict)  # That requests name, in order.
    first_bad: BadLine | None = None

    @property
    def num_lines(self) -> int:
        return len(self.checksums)

    @property
    def num_bad(self) -> int:
        return self.choices.count(0)

    def has_line(self, number: int) -> bool:
        return number < len(self.choices) and self.choices[number] >= 0


class Source:
    def __init__(self, path: str) -> None:
        self.path = path
        with explained(f"read {path}"):
            raw = os.fdopen(open_regular(path, os.O_RDONLY), "rb")
            self.identity = os.fstat(raw.fileno())
            self._file = io.TextIOWrapper(raw, json.detect_encoding(raw.read(4)), _MARK)

    def close(self) -> None:
        self._file.close()

    def survey(self) -> Survey:
        survey, digest = Survey(), hashlib.sha256()
        first_with: dict[bytes, int] = {}
        for number, text in self._texts():
            data = _numbered(number, text)
            digest.update(data)
            survey.checksums.append(zlib.crc32(data))
            line = parse_line(number, text)
            if isinstance(line, RequestLine):
                key = hashlib.sha256(line.custom_id.encode()).digest()[:15]
                if (first := first_with.setdefault(key, number)) != number:
                    survey.repeats[number] = first
                    line = _repeat(line, first)
            survey.choices.extend([-1] * (number - len(survey.choices)))
            if isinstance(line, RequestLine):
                survey.choices.append(line.choices)
                survey.models[line.model] = None
            else:
                survey.choices.append(0)
                survey.first_bad = survey.first_bad or line
        survey.digest = digest.hexdigest()[:16]
        return survey

    def lines(self, survey: Survey, skip: Container[int] = ()) -> Iterator[Line]:
        """Never one that differs from what the survey saw."""
        for found, checksum in zip_longest(self._texts(), survey.checksums):
            if found is None or zlib.crc32(_numbered(*found)) != checksum:
                raise BatchError(f"{self.path} changed while the job ran; restore it to continue")
            number, text = found
            if number not in skip:
                line = parse_line(number, text)
                yield _repeat(line, survey.repeats[number]) if number in survey.repeats else line

    def _texts(self) -> Iterator[tuple[int, str]]:
        """Of a line that is too long, only enough to tell."""

        def read() -> str:
            return self._file.readline(LINE_LENGTH + 1)

        with explained(f"read {self.path}"):
            self._file.seek(0)
            for number, text in enumerate(iter(read, ""), 1):
                if len(text) > LINE_LENGTH and not text.endswith("\n"):
                    while (rest := read()) and not rest.endswith("\n"):
                        pass
                    yield number, text
                elif text.strip(_PADDING).strip():
                    yield number, text.strip(_PADDING)


def _numbered(number: int, text: str) -> bytes:
    return f"{number} {text}\n".encode(errors="surrogatepass")


def _repeat(line: Line, first: int) -> BadLine:
    message = f"line {first} already has this custom_id"
    return BadLine(line.number, line.custom_id, "duplicate_custom_id", message, "custom_id")
