"""The process that sees one job through, from its hosts' start to its stored outputs."""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import BinaryIO

from ..._base.threads import in_thread
from ..._job_store.errors import NameInUse, PlatformFault
from ..._job_store.queries import stop_grace_seconds
from ..._job_store.records import Record
from ..._launch.calls import ChannelLost
from ..._launch.grace import WARNING_SIGNALS
from ..._storage.s3 import KMS_VARIABLE
from ..._storage.store import StoreError
from .attempt import Attempt
from .live_status import LiveStatus
from .log import Log
from .name_claim import NameClaim
from .pool import HostPool

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_BETWEEN_RETRIES = 1.0
_SECONDS_FOR_THE_CLAIM = 10.0
_RESERVED_BYTES = 1 << 17
_STOP_MESSAGES = {
    "Stopped": "Stopped on request",
    "MaxRuntimeExceeded": "The time limit has passed",
}


class _Job:
    def __init__(self, record: Record, verdict: BinaryIO) -> None:
        """`verdict` takes the refusal of the job's name, if any, to whoever asked for the job."""
        self._record, self._verdict = record, verdict
        self._request = request = record.request()
        self._status = LiveStatus(record)
        self._log = Log(
            record.log, request.algorithm.get("MetricDefinitions", []), self._status.on_metric
        )
        self._stop: str | None = None  # The status to end with.
        self._why_stopped = ""
        self._debugging = None
        if request.debug_config:
            from .debugging import Debugging  # Here, since it loads NumPy.

            self._debugging = Debugging(record, self._status, self._log)
        self._profiling = None
        if request.profiler_config:
            from .profiling import Profiling

            self._profiling = Profiling(record, self._status, self._log)
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] | None = None  # How a stop ends the present phase.
        self._training_pool: HostPool | None = None
        self._claim = NameClaim(request)
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()

    def run(self) -> None:
        request = self._request
        if endpoint := request.environment.get("S3_ENDPOINT_URL"):
            os.environ["S3_ENDPOINT_URL"] = endpoint
        if request.kms_key:
            os.environ[KMS_VARIABLE] = request.kms_key
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: self._signals.put(number))
        for number in WARNING_SIGNALS:
            signal.signal(number, self._forward)
        with contextlib.suppress(OSError):
            self._record.reserve.write_bytes(os.urandom(_RESERVED_BYTES))
        in_thread(self._watch)
        in_thread(self._pass_on_updates)
        retries = request.body.get("RetryStrategy", {}).get("MaximumRetryAttempts", 0)
        failure = self._attempt_until_settled(retries)
        (self._record.folder / "code.tar").unlink(missing_ok=True)
        if self._debugging:
            self._debugging.conclude()
        if self._profiling:  # Second, since its report has the debugger's findings.
            self._profiling.conclude()
        self._claim.release()
        self._record.reserve.unlink(missing_ok=True)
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
        attempt = Attempt(self._record, self._claim, self._log, stop_grace_seconds())
        pool, is_preparing = attempt.pool, True
        try:
            pool.start()
            if not self._verdict.closed:
                self._claim_the_name()
            self._enter_phase(pool.interrupt)
            self._advance("Downloading", "Fetching the code and the data")
            training = attempt.prepare()
            if self._debugging:
                self._debugging.begin()
            if self._profiling:
                self._profiling.begin()
            attempt.plan()
            self._enter_phase(training.stop)
            self._training_pool, is_preparing = pool, bool(self._stop)
            self._advance("Training", f"Training on {', '.join(pool.names)}")
            failure, fault = attempt.train(training)
            self._enter_phase(None)
            self._advance("Uploading", "Storing the outputs")
            return attempt.conclude(failure, fault)
        except ChannelLost:
            if is_preparing and self._stop:
                return None
            pool.until(lambda: pool.loss, _SECONDS_BETWEEN_RETRIES)
            raise PlatformFault(
                f"{pool.loss or 'lost a host'}{attempt.where_files_are()}"
            ) from None
        finally:
            self._training_pool = None
            if attempt.has_stored_outputs:
                model = self._request.output_uri("model")
                self._status.set(ModelArtifacts={"S3ModelArtifacts": model})
            self._enter_phase(None)
            pool.close(await_spawners=not pool.loss)

    def _claim_the_name(self) -> None:
        """If the store does not answer, the name is claimed before anything is written there."""
        claiming = futures.ThreadPoolExecutor().submit(self._claim.ensure)
        with self._verdict:
            try:
                claiming.result(_SECONDS_FOR_THE_CLAIM)
            except NameInUse as error:
                shutil.rmtree(self._record.folder, ignore_errors=True)
                os.write(self._verdict.fileno(), os.fsencode(str(error)))
                os._exit(0)
            except (OSError, ImportError, futures.TimeoutError) as error:
                why = str(error) or "the store of the outputs does not answer"
                self._log.say(f"Warning: {why}. If that lasts, the outputs will stay on disk")

    def _forward(self, number: int, _: object) -> None:
        if (pool := self._training_pool) is not None:
            pool.forward(number)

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
        deadline, is_signalled = time.monotonic() + limit, False
        while True:
            with contextlib.suppress(queue.Empty):
                is_signalled = bool(self._signals.get(timeout=_SECONDS_BETWEEN_LOOKS))
            reason = self._requested_stop()
            request = "Stopped" if is_signalled or reason is not None else None
            with self._lock:
                # Once training has ended by itself, there is nothing left to stop.
                if not self._stop and self._interrupt and (request or time.monotonic() > deadline):
                    self._stop = request or "MaxRuntimeExceeded"
                    self._why_stopped = reason or _STOP_MESSAGES[self._stop]
                    self._interrupt()
                    self._advance("Stopping", self._why_stopped)
            self._status.save()

    def _requested_stop(self) -> str | None:
        with contextlib.suppress(OSError):
            return self._record.stop_request.read_text(errors="replace")
        return None

    def _pass_on_updates(self) -> None:
        passed = self._request.body
        while True:
            time.sleep(5 * _SECONDS_BETWEEN_LOOKS)
            with contextlib.suppress(OSError):
                if (pool := self._training_pool) and (
                    body := self._record.request().body
                ) != passed:
                    pool.on_each(lambda _, host: host.write_config(body))
                    passed = body
                    if self._profiling:
                        self._profiling.start_rules()


if __name__ == "__main__":
    _Job(Record(Path(sys.argv[1])), open(int(sys.argv[2]), "wb")).run()  # noqa: SIM115
    os._exit(0)  # A download that a stop cut short may still be running.
