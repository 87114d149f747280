"""The calls of SageMaker's API that Ringfuse answers, for the command, client and Estimator."""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._base.optional import require
from ..._base.threads import in_thread
from ..._job_store.errors import BadRequest, NameInUse
from ..._job_store.fields import Place
from ..._job_store.queries import running_record, stop_grace_seconds
from ..._job_store.records import ENDINGS, Record, find_record, jobs_folder, new_status
from ..._job_store.request import Request, SyncedFolder
from ..._job_store.schema import UPDATE
from ..._storage.store import is_local
from .._code import code_uri, gather_code
from .._machines import choose_machines
from .requests import check_request

_SUPERVISOR = "ringfuse.jobs._controller.supervisor"
_SECONDS_BETWEEN_LOOKS = 0.05


def create(
    given: Any, folder: Path, hostfile: str | os.PathLike[str] | None, ignored: Sequence[str] = ()
) -> Request:
    """Starts a job, or refuses and leaves nothing. The caller has left out what is `ignored`."""
    request, notes = check_request(given, folder, ignored)
    if request.profiler_config:
        from .._controller.profiling import check_profiling  # Here, since these load NumPy.

        notes += check_profiling(request)
    if request.debug_config:
        from .._debug_config import hook_variables

        hook_variables(request, "/")
    stop_grace_seconds()
    machines = choose_machines(len(request.hosts), hostfile)
    if len(machines) > 1 and request.body.get("EnableInterContainerTrafficEncryption"):
        raise BadRequest(
            "EnableInterContainerTrafficEncryption is true, but tensors cross the network between "
            "machines unencrypted. Set it to false, or run the job on one machine"
        )
    _check_local_paths(request)
    jobs = jobs_folder()
    jobs.mkdir(parents=True, exist_ok=True)
    in_use = NameInUse(
        f"TrainingJobName {request.name} is in use; to free it, remove {jobs / request.name}"
    )
    if (jobs / request.name).exists():
        raise in_use
    draft = Record(Path(tempfile.mkdtemp(prefix=".", dir=jobs)))
    try:
        if is_local(code_uri(request) or "/"):  # So that later edits do not reach this job.
            gather_code(request, draft.code, jobs)
        draft.write_request(request, machines)
        draft.write_status(new_status())
        draft.log.touch()
        with draft.lock.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                record = Record(draft.folder.rename(jobs / request.name))
            except OSError:
                raise in_use from None
            _start_supervisor(record, lock.fileno())
    finally:
        shutil.rmtree(draft.folder, ignore_errors=True)
    for note in notes:
        print(f"ringfuse: {note}", file=sys.stderr)
    return request


def _check_local_paths(request: Request) -> None:
    for index, channel in enumerate(request.channels):
        uri = channel["DataSource"].get("S3DataSource", {}).get("S3Uri", "")
        if is_local(uri) and not os.path.exists(uri):
            field = f"InputDataConfig[{index}].DataSource.S3DataSource.S3Uri"
            raise BadRequest(f"{field} is {uri}, which does not exist")
    for name, (folder, uri) in request.synced_folders().items():
        real = [os.path.realpath(path) for path in (folder, uri)]
        if is_local(uri) and os.path.commonpath(real) in real:
            raise BadRequest(
                f"the LocalPath for {name}, {folder}, overlaps its store, {uri}, so the job would "
                "copy its own copies"
            )
    targets = {"OutputDataConfig.S3OutputPath": request.body["OutputDataConfig"]["S3OutputPath"]}
    targets |= {
        f"the store for {name}": each.uri for name, each in request.synced_folders().items()
    }
    for field, uri in targets.items():
        if not is_local(uri) and not importlib.util.find_spec("s3fs"):  # Importing it is slow.
            require("s3fs", f"{field}, {uri},")
        if is_local(uri):
            start = next(path for path in (Path(uri), *Path(uri).parents) if os.path.exists(path))
            if not start.is_dir() or not os.access(start, os.W_OK | os.X_OK):
                raise BadRequest(
                    f"{field} is {uri}, but {start} is no folder that you can write to"
                )


def _start_supervisor(record: Record, lock: int) -> None:
    """Returns once it has claimed the job's name in the store."""
    variables = dict(os.environ)
    if folders := variables.get("PYTHONPATH"):  # The job's processes run in other folders.
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders.split(os.pathsep)))
    verdict, its_end = os.pipe()
    with record.log.open("ab") as log, open(its_end, "wb"):
        process = subprocess.Popen(
            [sys.executable, "-m", _SUPERVISOR, record.folder, str(its_end)],
            cwd="/",
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock, its_end],
            start_new_session=True,
        )
    os.write(lock, b"%d" % process.pid)
    in_thread(process.wait)
    with open(verdict, "rb") as pipe:
        if refusal := pipe.read():
            raise NameInUse(os.fsdecode(refusal))


def forward_signal(name: object, number: int) -> None:
    """To the job's script, by way of its supervisor on this machine."""
    with contextlib.suppress(BadRequest, ProcessLookupError):  # It has ended.
        os.kill(int(running_record(name).lock.read_text()), number)


def update(given: Mapping[str, Any]) -> Request:
    changes = UPDATE.check(given, Place(Path.cwd()))
    with running_record(changes["TrainingJobName"]).changing_request() as request:
        body, before = request.body, request.synced_folders().get("profiler")
        if "ProfilerConfig" in changes:
            earlier = {**body.get("ProfilerConfig", {}), "DisableProfiler": False}
            body["ProfilerConfig"] = earlier | changes["ProfilerConfig"]
        if rules := changes.get(key := "ProfilerRuleConfigurations"):
            by_name = {rule["RuleConfigurationName"]: rule for rule in body.get(key, []) + rules}
            body[key] = list(by_name.values())
        if request.profiler_config:
            _check_update(request, before)
    return request


def _check_update(request: Request, before: SyncedFolder | None) -> None:
    from .._controller.profiling import check_profiling

    if before is None:
        raise BadRequest(
            f"the job {request.name} began with no ProfilerConfig. To be profiled later, a job "
            "needs one from the start, with DisableProfiler true"
        )
    if request.synced_folders()["profiler"].uri != before.uri:
        raise BadRequest(
            f"ProfilerConfig.S3OutputPath cannot change: the profile is in {before.uri}"
        )
    for warning in check_profiling(request):
        print(f"ringfuse: {warning}", file=sys.stderr)


def follow(name: object, show: Callable[[str], object], to_the_end: bool = True) -> None:
    """Shows the job's log."""
    record, decoder = find_record(name), codecs.getincrementaldecoder("utf-8")("replace")
    with record.log.open("rb") as log:
        while True:
            last = not to_the_end or record.status()["TrainingJobStatus"] in ENDINGS
            while chunk := log.read(1 << 20):
                show(decoder.decode(chunk))
            if last:
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def print_at_once(text: str) -> None:
    print(text, end="", flush=True)
