"""Each job's folder under RINGFUSE_HOME. Its supervisor holds a lock there while it lives."""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._base.documents import dump_stored, load_stored
from .._base.environment import home
from .._base.spelling import nearest
from .._storage.store import Store
from .errors import NoSuchJob
from .fields import Place
from .request import Request
from .schema import JOB_NAME

ENDINGS = ("Completed", "Failed", "Stopped")
_REASON_LENGTH = 1024


def jobs_folder() -> Path:
    return home() / "jobs"


def job_names() -> list[str]:
    paths = jobs_folder().glob("*/status.json")
    return sorted(path.parent.name for path in paths if not path.parent.name.startswith("."))


def find_record(name: object) -> Record:
    folder = jobs_folder() / JOB_NAME.check(name, Place(Path(), "TrainingJobName"))
    if not (folder / "status.json").exists():
        raise NoSuchJob(f"there is no job {name} in {folder.parent}{nearest(name, job_names())}")
    return Record(folder)


def new_status() -> dict[str, Any]:
    status = {"CreationTime": time.time(), "SecondaryStatusTransitions": []}
    advance(status, "Starting", "Starting the hosts")
    return status


def advance(status: dict[str, Any], secondary: str, message: str, now: float | None = None) -> None:
    now = now or time.time()
    primary = "Stopped" if secondary == "MaxRuntimeExceeded" else secondary
    if primary not in (*ENDINGS, "Stopping"):
        primary = "Stopping" if status.get("TrainingJobStatus") == "Stopping" else "InProgress"
    status.update(TrainingJobStatus=primary, SecondaryStatus=secondary, LastModifiedTime=now)
    transitions = status["SecondaryStatusTransitions"]
    if transitions:
        transitions[-1]["EndTime"] = now
    transitions.append({"Status": secondary, "StartTime": now, "StatusMessage": message})
    if secondary == "Downloading":
        status.setdefault("TrainingStartTime", now)
    if primary in ENDINGS:
        transitions[-1]["EndTime"] = status["TrainingEndTime"] = now
    if primary == "Failed":
        status["FailureReason"] = message[:_REASON_LENGTH]
        transitions[-1]["StatusMessage"] = "The job failed"


class Record:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "log"
        self.code = folder / "code"
        self.lock = folder / "lock"
        self.reserve = folder / "reserve"  # Room for the last status, should the disk fill up.
        self.stop_request = folder / "stop"
        self.request_file = folder / "request.json"

    def request(self) -> Request:
        stored = self._read(self.request_file)
        return Request(stored["request"], Path(stored["folder"]))

    def machines(self) -> list[str]:
        return list(self._read(self.request_file)["machines"])

    def write_request(self, request: Request, machines: list[str]) -> None:
        self._write(
            self.request_file, request=request.body, folder=str(request.folder), machines=machines
        )

    @contextlib.contextmanager
    def changing_request(self) -> Iterator[Request]:
        with (self.folder / "request.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield (request := self.request())
            self.write_request(request, self.machines())

    def status(self) -> dict[str, Any]:
        supervised = self._is_supervised()  # First, since a supervisor writes and then leaves.
        status: dict[str, Any] = self._read(self.folder / "status.json")["status"]
        if status["TrainingJobStatus"] in ENDINGS:
            return status
        if not supervised:
            reason = (
                f"InternalServerError: the job's supervisor died. Its files are in {self.folder}"
            )
            advance(
                status, "Failed", reason, max(status["LastModifiedTime"], self.log.stat().st_mtime)
            )
        elif self.stop_request.exists():
            status["TrainingJobStatus"] = "Stopping"
        return status

    def write_status(self, status: dict[str, Any]) -> None:
        self._write(self.folder / "status.json", status=status)

    def _is_supervised(self) -> bool:
        with self.lock.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    @staticmethod
    def _read(path: Path) -> Any:
        return load_stored(path, path.read_bytes())

    @staticmethod
    def _write(path: Path, **content: Any) -> None:
        Store().write(str(path), [dump_stored(content, indent=1)])
