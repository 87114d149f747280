"""The process that sees one job through, from its hosts' start to its stored outputs."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from .._launch.agent import in_thread
from .._storage.store import FileChanged, Store, StoreError, is_local, join
from . import _archives
from ._code import code_uri, gather_code
from ._crew import Crew
from ._errors import PlatformFault
from ._link import LinkLost
from ._live_status import LiveStatus
from ._log import Log
from ._outputs import store_outputs
from ._records import Record
from ._service import grace_seconds
from ._strategies import Cluster, Launch, Process, choose_strategy
from ._training import Training

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_BETWEEN_RETRIES = 1.0
# Of a script's failure, so that the reason still says where files are.
_LONGEST_BESIDE_A_FAULT = 400
_STOP_MESSAGES = {
    "Stopped": "Stopped on request",
    "MaxRuntimeExceeded": "The time limit has passed",
}


class _Job:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._request = request = record.request()
        self._status = LiveStatus(record)
        self._log = Log(
            record.log, request.algorithm.get("MetricDefinitions", []), self._status.on_metric
        )
        self._stop: str | None = None  # The status to end with.
        self._why_stopped = ""
        self._debugging = None
        if request.debug_config:
            from ._debugging import Debugging  # Here, since it loads NumPy.

            self._debugging = Debugging(record, self._status, self._log)
        self._profiling = None
        if request.profiler_config:
            from ._profiling import Profiling

            self._profiling = Profiling(record, self._status, self._log)
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] | None = None  # How a stop ends the present phase.
        self._ready_crew: Crew | None = None

    def run(self) -> None:
        request = self._request
        if endpoint := request.environment.get("S3_ENDPOINT_URL"):
            os.environ["S3_ENDPOINT_URL"] = endpoint
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._record.stop_wish.touch())
        in_thread(self._watch)
        in_thread(self._pass_on_updates)
        in_thread(self._try_the_store)
        retries = request.body.get("RetryStrategy", {}).get("MaximumRetryAttempts", 0)
        failure = self._attempt_until_settled(retries)
        (self._record.folder / "code.tar").unlink(missing_ok=True)
        if self._debugging:
            self._debugging.conclude()
        if self._profiling:  # Second, since its report has the debugger's findings.
            self._profiling.conclude()
        with self._lock:
            ending = "Failed" if failure else self._stop or "Completed"
            message = failure or self._why_stopped or "The job has completed"
            self._log.say(f"{ending}: {message}")
            self._status.advance(ending, message)

    def _attempt_until_settled(self, retries: int) -> str | None:
        """Returns why the job failed, if it did."""
        while True:
            try:
                return self._attempt()
            except (PlatformFault, StoreError) as error:
                if self._stop or not retries:
                    return f"InternalServerError: {error}"
                retries -= 1
                self._advance("Starting", f"Trying again, after this: {error}")
                time.sleep(_SECONDS_BETWEEN_RETRIES)
            except (OSError, ValueError, ImportError) as error:
                return f"ClientError: {error}"
            except Exception as error:
                traceback.print_exc()
                return f"InternalServerError: {error!r}"

    def _attempt(self) -> str | None:
        training = Training(self._log)
        crew = Crew(self._request, self._record.machines(), self._log, training.on_trouble)
        try:
            self._enter_phase(crew.terminate)
            launch, bystanders = self._prepare(crew)
            self._ready_crew = crew
            self._enter_phase(lambda: training.stop(grace_seconds()))
            self._advance("Training", f"Training on {', '.join(crew.names)}")
            try:
                return self._conclude(crew, *self._train(crew, training, launch, bystanders))
            finally:
                self._ready_crew = None
        except LinkLost as error:
            if self._interrupt == crew.terminate and self._stop:
                return None
            crew.close()
            raise PlatformFault(f"{crew.loss or error}{self._where_files_are()}") from None
        finally:
            self._enter_phase(None)
            crew.close()

    def _prepare(self, crew: Crew) -> tuple[Launch, list[Process]]:
        request, record = self._request, self._record
        self._advance("Downloading", "Fetching the code and the data")
        if not (archive := record.folder / "code.tar").exists():
            if not is_local(code_uri(request) or "/"):
                gather_code(request, record.code, record.folder.parent)
            members = _archives.members(record.code, _archives.names_in(record.code))
            Store().write(str(archive), itertools.chain(members, [_archives.END]))
        hosts = crew.arrive(record.request(), record.folder)
        addresses = {name: host.address for name, host in hosts.items()}
        denials = crew.on_each(lambda _, steward: steward.make_namespace(addresses))
        if denied := [name for name, why in denials.items() if why]:
            self._log.say(
                f"Warning: no mount namespace on {', '.join(denied)} ({denials[denied[0]]}). Paths "
                f"under /opt/ml in the request now lead to {record.folder}/hosts/HOST/ml, but "
                "those in the script do not, and names such as algo-1 do not resolve"
            )
        crew.on_each(lambda _, steward: steward.download())
        if self._debugging:
            self._debugging.begin()
        if self._profiling:
            self._profiling.begin()
        taking_part = request.distribution_hosts
        strategy = choose_strategy(request.settings, len(taking_part), record.code)
        launch = strategy(Cluster([hosts[name] for name in taking_part], request.settings))
        return launch, [Process(host) for name, host in hosts.items() if name not in taking_part]

    def _train(
        self, crew: Crew, training: Training, launch: Launch, bystanders: list[Process]
    ) -> tuple[str | None, Exception | None]:
        """Why the script failed, or else what failed around it."""
        try:
            failure = training.run(crew, launch, bystanders)
        except (PlatformFault, OSError, ValueError) as fault:
            return None, fault
        if failure is None:
            return None, None
        own = crew.on_each(lambda _, steward: steward.failure_text())
        return own[failure.host] or next(filter(None, own.values()), failure.text), None

    def _conclude(self, crew: Crew, failure: str | None, fault: Exception | None) -> str | None:
        """However training ended, what it wrote is stored."""
        self._enter_phase(None)
        self._advance("Uploading", "Storing the outputs")
        problems = []
        try:
            crew.on_each(lambda _, steward: steward.finish(failure or (fault and str(fault))))
        except (OSError, ImportError) as error:
            problems.append(str(error))
        try:
            whole = store_outputs(self._request, crew, self._record.folder, self._log)
            model = self._request.output_uri("model")
            self._status.set(ModelArtifacts={"S3ModelArtifacts": model})
        except (OSError, ImportError, FileChanged) as error:
            problems.insert(0, str(error))
        if problems:
            unstored = f"Not all was stored{self._where_files_are()}: {'; '.join(problems)}"
            self._log.say(unstored)
            return (
                f"AlgorithmError: {failure[:_LONGEST_BESIDE_A_FAULT]}\n{unstored}"
                if failure
                else f"InternalServerError: {unstored}"
            )
        crew.on_each(lambda host, steward: steward.tidy(whole[host]))
        if fault is not None:
            raise fault
        return failure and f"AlgorithmError: {failure}"

    def _where_files_are(self) -> str:
        return f" (each host's files are in {self._record.folder}/hosts)"

    def _advance(self, secondary: str, message: str) -> None:
        self._log.say(f"{secondary}: {message}")
        self._status.advance(secondary, message)

    def _enter_phase(self, interrupt: Callable[[], None] | None) -> None:
        with self._lock:
            self._interrupt = interrupt
            if self._stop and interrupt:
                interrupt()

    def _watch(self) -> None:
        limit = self._request.body["StoppingCondition"]["MaxRuntimeInSeconds"]
        deadline = time.monotonic() + limit
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            self._status.save()
            wish = "Stopped" if self._record.stop_wish.exists() else None
            with self._lock:
                # Once training has ended by itself, there is nothing left to stop.
                if not self._stop and self._interrupt and (wish or time.monotonic() > deadline):
                    self._stop = wish or "MaxRuntimeExceeded"
                    reason = self._record.stop_wish.read_text(errors="replace") if wish else ""
                    self._why_stopped = reason or _STOP_MESSAGES[self._stop]
                    self._advance("Stopping", self._why_stopped)
                    self._interrupt()

    def _pass_on_updates(self) -> None:
        passed = self._request.body
        while True:
            time.sleep(5 * _SECONDS_BETWEEN_LOOKS)
            with contextlib.suppress(LinkLost, OSError):
                if (crew := self._ready_crew) and (body := self._record.request().body) != passed:
                    for name in crew.names:
                        crew[name].write_config(body)
                    passed = body
                    if self._profiling:
                        self._profiling.start_rules()

    def _try_the_store(self) -> None:
        """Finds a wrong bucket or key now, and has the client loaded before the end needs it."""
        if not is_local(uri := self._request.body["OutputDataConfig"]["S3OutputPath"]):
            try:
                Store().find(join(uri, self._request.name, "output"))
            except (OSError, ImportError) as error:
                self._log.say(f"Warning: {error}. If that lasts, the outputs will stay on disk")


if __name__ == "__main__":
    _Job(Record(Path(sys.argv[1]))).run()
    os._exit(0)  # A download that a stop cut short may still be running.
