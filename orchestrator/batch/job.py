"""A job and its output file, which is its only state: a line is done once it has a record.

Users store that file, and a later run reads it back: see docs/batch.md for the format.
"""

import codecs
import fcntl
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from orchestrator.batch.source import (
    BadLine,
    BatchError,
    Line,
    Source,
    Survey,
    explained,
    open_regular,
)
from orchestrator.config.settings import Settings, UsageError

logger = logging.getLogger(__name__)


_OPENING_BYTES = 4096
_ID = r"\Abatch_req_[0-9a-f]{16}_[1-9][0-9]{0,17}\Z"  # The input's digest, and the line's number.


class _Body(msgspec.Struct):
    model: str | None = None
    system_fingerprint: str | None = None  # The weights' fingerprint, then any adapter's digest.


class _Response(msgspec.Struct):
    body: _Body


class _Record(msgspec.Struct):
    """The part of a record that is read back."""

    id: Annotated[str, msgspec.Meta(pattern=_ID)]
    custom_id: str | None
    response: _Response | None
    error: dict[str, Any] | None

    @property
    def number(self) -> int:
        return int(self.id.rpartition("_")[2])


def request_id(digest: str, number: int) -> str:
    return f"{digest}_{number}"


def format_record(digest: str, line: Line, status: int, body: dict[str, Any] | None) -> bytes:
    """A line's record, with the reply's status and body. A bad line has no reply."""
    name = request_id(digest, line.number)
    record: dict[str, Any] = {
        "id": f"batch_req_{name}",
        "custom_id": line.custom_id,
        "response": body and {"status_code": status, "request_id": name, "body": body},
        "error": None,
    }
    if body and (fault := body.get("error")):
        code = fault["code"] or fault["type"]
        line = BadLine(line.number, line.custom_id, code, fault["message"], fault["param"])
    if isinstance(line, BadLine):
        error = {"code": line.code, "message": f"line {line.number}: {line.message}"}
        record["error"] = error | {"param": line.param, "line": line.number}
    data = msgspec.json.encode(record)
    # Some readers, such as Python's `splitlines`, would end the line at these.
    for character in "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data + b"\n"


def _read_record(data: bytes) -> _Record | None:
    """The record, or None unless it is a whole one of ours."""
    try:
        return msgspec.json.decode(data, type=_Record)
    except (ValueError, RecursionError):
        return None


class Ledger:
    """The output, open and locked. Nothing in it is changed until all is known to be ours."""

    def __init__(self, path: str, source: Source) -> None:
        self.path = path
        self._source_path = source.path
        self._where = os.path.abspath(os.path.expanduser(path))  # Ray changes directory.
        with suppress(OSError):
            if os.path.samestat(os.stat(self._where), source.identity):
                raise BatchError(f"{path} is the input itself; give another file for the output")
        with explained(f"write {path}"):
            self._descriptor = open_regular(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._lock()
        self.num_records = 0
        self.num_failed = 0
        self.model: str | None = None  # The base model of the answers so far.
        self.fingerprint: str | None = None
        self.adapters: dict[str, str] = {}  # The digests of those that gave answers, by name.
        self._done = bytearray()  # By line number.
        self._size = 0  # Of the whole records.
        self._failure: str | None = None

    def close(self) -> None:
        os.close(self._descriptor)

    def __contains__(self, number: object) -> bool:
        return isinstance(number, int) and bool(self._done[number])

    def recover(self, survey: Survey) -> None:
        """Finds what is done, and drops a last record that was cut short."""
        self._done = bytearray(len(survey.choices))
        data = b"\n"
        with explained(f"read {self.path}"), open(self._descriptor, "rb", closefd=False) as file:
            # A large file of another kind may have no line break to stop at.
            if file.read(_OPENING_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()[:1] not in b"{":
                raise self._foreign(1)
            file.seek(0)
            for position, data in enumerate(file, 1):
                content = data.removeprefix(codecs.BOM_UTF8).strip()
                if record := _read_record(content):
                    self._check(record, position, survey)
                    self._note(record)
                elif _is_torn(data, survey.digest):
                    logger.info("Dropping the unfinished record at the end of %s", self.path)
                    os.ftruncate(self._descriptor, self._size)
                    return
                elif content:
                    raise self._foreign(position)
                self._size += len(data)
        if not data.endswith(b"\n"):
            self._write(b"\n")

    def append(self, data: bytes) -> None:
        record = _read_record(data)
        assert record is not None and record.number not in self
        self._write(data)
        self._note(record)

    def sync(self) -> None:
        """Makes the records outlive the host. Once appended, they outlive this process."""
        with explained(f"write {self.path}"):
            os.fsync(self._descriptor)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.stat(self._where), os.fstat(self._descriptor)):
                    return
        raise BatchError(f"{self.path} was moved, deleted or replaced while the job ran")

    def _lock(self) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise BatchError(f"another run is writing {self.path}; wait for it to end") from None
        except OSError as error:
            logger.warning(
                "Cannot lock %s (%s), so see to it that no other run writes there",
                *(self.path, error.strerror),
            )

    def _check(self, record: _Record, position: int, survey: Survey) -> None:
        if not record.id.startswith(f"batch_req_{survey.digest}_"):
            raise BatchError(
                f"{self.path} holds the results of another input, or {self._source_path} has "
                "changed since; restore the input, or give another file for the output"
            )
        if not survey.has_line(record.number):
            raise self._foreign(position)
        if record.number in self:
            raise BatchError(
                f"line {position} of {self.path} is a second record for line {record.number} of "
                f"{self._source_path}; remove one of the two"
            )

    def _foreign(self, position: int) -> BatchError:
        advice = "remove that line to continue" if self.num_records else "give another file"
        return BatchError(
            f"line {position} of {self.path} is not a record of this job, so the file was left "
            f"as it is; {advice}"
        )

    def _note(self, record: _Record) -> None:
        self._done[record.number] = True
        self.num_records += 1
        self.num_failed += record.error is not None
        body = record.response.body if record.response else _Body()
        weights, _, adapter = (body.system_fingerprint or "").partition("+")
        if body.model and adapter:
            self.adapters.setdefault(body.model, adapter)
        else:
            self.model = self.model or body.model
        self.fingerprint = self.fingerprint or weights or None

    def _write(self, data: bytes) -> None:
        """Appends, unless a write has failed: the data might then follow a part of a record."""
        if self._failure is None:
            try:
                left = memoryview(data)
                while left:
                    left = left[os.write(self._descriptor, left) :]
                self._size += len(data)
                return
            except OSError as error:
                self._failure = error.strerror or str(error)
                with suppress(OSError):
                    os.ftruncate(self._descriptor, self._size)
        raise BatchError(
            f"cannot write {self.path}: {self._failure}. Its {self.num_records} records are kept; "
            "once there is room, run the same command to continue"
        )


def _is_torn(data: bytes, digest: str) -> bool:
    """Whether this is a record cut short. After a power cut, the rest may read as zeros."""
    start = f'{{"id":"batch_req_{digest}_'.encode()
    return not data.endswith(b"\n") and start.startswith(data.rstrip(b"\0")[: len(start)])


@dataclass(frozen=True)
class BatchJob:
    source: Source
    survey: Survey
    ledger: Ledger

    @property
    def num_left(self) -> int:
        return self.survey.num_lines - self.ledger.num_records

    def lines_left(self) -> Iterator[Line]:
        return self.source.lines(self.survey, self.ledger)

    def needs_server(self) -> bool:
        return any(self._requests_left())

    def choose_model(self, given: str | None, settings: Settings) -> str | None:
        """The model to load, or None if none is named and none is needed."""
        adapters = settings.adapter_paths.keys() | self.ledger.adapters.keys()
        named = [m for m in self.survey.models if m and m not in adapters]
        # A job goes on with its model, even if an earlier line has become valid since it began.
        named.sort(key=lambda m: m != self.ledger.model)
        model = given or next(iter(named), None)
        if model is None:
            if self.needs_server():
                kind = "base model" if adapters else "model"
                raise UsageError(f"no line of {self.source.path} names a {kind}; give --model")
            return None
        name = settings.served_model_name or model
        if self.ledger.model not in (None, name) and (given or self.needs_server()):
            raise BatchError(
                f"{self.ledger.path} holds answers of {self.ledger.model!r}, not of {name!r}; give "
                "another file for the output, or that --served-model-name if it is the same model"
            )
        if self.needs_server() and not self.survey.models.keys() & {None, name, *adapters}:
            asked = f"{next(iter(self.survey.models)):.200}"
            raise UsageError(
                f"no line of {self.source.path} asks for the model {name!r}; to answer those that "
                f"ask for {asked!r} with it, give that as --served-model-name"
            )
        return model

    def check_queue(self, max_queued: int) -> None:
        for number, choices in self._requests_left():
            if choices > max_queued:
                raise UsageError(
                    f"line {number} of {self.source.path} asks for {choices} choices at once, but "
                    f"--max-queued-requests is {max_queued}; raise it"
                )

    def check_weights(self, fingerprint: str) -> None:
        if self.ledger.fingerprint not in (None, fingerprint):
            raise BatchError(
                f"{self.ledger.path} holds answers of weights with the fingerprint "
                f"{self.ledger.fingerprint}, not {fingerprint}; load the same checkpoint as "
                "before, or give another file for the output"
            )

    def check_adapters(self, digests: Mapping[str, str]) -> None:
        for name, digest in self.ledger.adapters.items():
            if digests.get(name) != digest:
                now = f"now has {digests[name]}" if name in digests else "is not in --lora-modules"
                raise BatchError(
                    f"{self.ledger.path} holds answers of the adapter {name!r} with the digest "
                    f"{digest}, which {now}; give the same adapter and --dtype as before, or "
                    "another file for the output"
                )

    def record(self, line: Line, status: int = 0, body: dict[str, Any] | None = None) -> None:
        self.ledger.append(format_record(self.survey.digest, line, status, body))

    def reject_rest(self) -> None:
        """Finishes a job that needs no server."""
        for line in self.lines_left() if self.num_left else ():
            assert isinstance(line, BadLine)
            self.record(line)

    def _requests_left(self) -> Iterator[tuple[int, int]]:
        for number, choices in enumerate(self.survey.choices):
            if choices > 0 and number not in self.ledger:
                yield number, choices


@contextmanager
def open_job(input_path: str, output_path: str) -> Iterator[BatchJob]:
    with closing(Source(input_path)) as source:
        survey = source.survey()
        if (bad := survey.first_bad) and not survey.models:
            raise BatchError(
                f"{input_path} holds no request in OpenAI's batch format; "
                f"line {bad.number}: {bad.message}"
            )
        with closing(Ledger(output_path, source)) as ledger:
            ledger.recover(survey)
            if bad and ledger.num_records < survey.num_lines:
                logger.warning(
                    "%s has %d bad line(s), which get error records; the first is line %d (%s)",
                    *(input_path, survey.num_bad, bad.number, bad.code),
                )
            yield BatchJob(source, survey, ledger)
