"""The output file, which is also the job's only state: a line is done once it has a record."""

import codecs
import fcntl
import logging
import os
from contextlib import suppress

from orchestrator.batch.files import BatchError, explained, open_regular
from orchestrator.batch.records import Receipt, read_record, record_start
from orchestrator.batch.source import Source, Survey

logger = logging.getLogger(__name__)

_OPENING_BYTES = 4096


class Ledger:
    """Holds a lock on the file. It changes nothing there until all of it is known to be ours."""

    def __init__(self, path: str, source: Source) -> None:
        self.path, self._source_path = path, source.path
        self._where = os.path.abspath(os.path.expanduser(path))  # Ray changes directory.
        with suppress(OSError):
            if os.path.samestat(os.stat(self._where), source.identity):
                raise BatchError(f"{path} is the input itself; give another file for the output")
        with explained(f"write {path}"):
            self._descriptor = open_regular(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._lock()
        self.num_records = self.num_failed = 0
        self.model: str | None = None  # That gave the answers so far, as is the next.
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
                if receipt := read_record(content):
                    self._check(receipt, position, survey)
                    self._note(receipt)
                elif _is_torn(data, survey.digest):
                    logger.info("Dropping the unfinished record at the end of %s", self.path)
                    os.ftruncate(self._descriptor, self._size)
                    return
                elif content:
                    raise self._foreign(position)
                self._size += len(data)
        if not data.endswith(b"\n"):
            self._write(b"\n")

    def append(self, record: bytes) -> None:
        receipt = read_record(record)
        assert receipt is not None and receipt.number not in self
        self._write(record)
        self._note(receipt)

    def sync(self) -> None:
        """A record outlives this process as soon as it is appended, and the host after this."""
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

    def _check(self, receipt: Receipt, position: int, survey: Survey) -> None:
        if receipt.digest != survey.digest:
            raise BatchError(
                f"{self.path} holds the results of another input, or {self._source_path} has "
                "changed since; restore the input, or give another file for the output"
            )
        if not survey.has_line(receipt.number):
            raise self._foreign(position)
        if receipt.number in self:
            raise BatchError(
                f"line {position} of {self.path} is a second record for line {receipt.number} of "
                f"{self._source_path}; remove one of the two"
            )

    def _foreign(self, position: int) -> BatchError:
        advice = "remove that line to continue" if self.num_records else "give another file"
        return BatchError(
            f"line {position} of {self.path} is not a record of this job, so the file was left "
            f"as it is; {advice}"
        )

    def _note(self, receipt: Receipt) -> None:
        self._done[receipt.number] = True
        self.num_records += 1
        self.num_failed += receipt.failed
        if receipt.model and receipt.adapter:
            self.adapters.setdefault(receipt.model, receipt.adapter)
        else:
            self.model = self.model or receipt.model
        self.fingerprint = self.fingerprint or receipt.fingerprint

    def _write(self, data: bytes) -> None:
        """After one failure nothing is written, since it might follow a part of a record."""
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
    """After a power cut, what had not reached the disk may read as zeros."""
    start = record_start(digest)
    return not data.endswith(b"\n") and start.startswith(data.rstrip(b"\0")[: len(start)])
