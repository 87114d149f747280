"""The supervisor's side of a job's hosts: it starts their stewards, and answers their calls."""

from __future__ import annotations

import dataclasses
import json
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from .._launch.agent import in_thread
from .._launch.hosts import place_ranks
from .._launch.overseer import JobFailed, Terminated
from .._launch.plan import Plan
from .._launch.starters import choose_mpi
from .._launch.supervisor import Supervisor
from .._launch.switchboard import Switchboard
from .._storage.store import Disk, Store
from ._link import LINK_VARIABLE, LinkLost, Proxy, serve
from ._log import Log
from ._machines import in_slurm
from ._request import Request

_Result = TypeVar("_Result")


class Crew:
    def __init__(
        self, request: Request, machines: list[str], log: Log, on_trouble: Callable[..., None]
    ) -> None:
        """`on_trouble` gets "raised", "exiting", "broken" or "lost", and the details."""
        self.names = request.hosts
        numbers = range(1, len(self.names) + 1)
        self.machine_of = {
            f"algo-{n}": machines[n - 1] if machines else "localhost" for n in numbers
        }
        self.loss: str | None = None  # Why the stewards are gone.
        self._log = log
        self._on_trouble = on_trouble
        self._stewards: dict[str, Future[Proxy]] = {name: Future() for name in self.names}
        self._dismissed = threading.Event()
        self._placed = place_ranks(
            [(self.machine_of[name], 1) for name in self.names], len(self.names)
        )
        self._switchboard = Switchboard(self._placed, self._answer)
        command = [sys.executable, "-m", f"{__package__}._steward"]
        self._launch = Supervisor(self.plan_for(self.names, command), self)
        self._launching = in_thread(self._run)

    def plan_for(
        self, hosts: Sequence[str], command: list[str], mpi_options: Sequence[str] | None = None
    ) -> Plan:
        """A rank for each of `hosts`, in which a host's repeats are adjacent."""
        board = self._switchboard
        placed = place_ranks([(self.machine_of[name], 1) for name in hosts], len(hosts))
        variables = {LINK_VARIABLE: json.dumps([board.addresses, board.port, board.secret])}
        plan = Plan(command, placed, False, variables, mpi_arguments=mpi_options or ())
        # Slurm's nodes often refuse ssh. mpirun uses srun, whose steps must then share the nodes.
        if in_slurm() and not all(host.is_local for host in placed):
            return dataclasses.replace(
                plan,
                use_mpi=choose_mpi(None),
                variables={**variables, "SLURM_OVERLAP": "1"},
                mpi_arguments=["--oversubscribe", *plan.mpi_arguments],
            )
        return dataclasses.replace(plan, use_mpi=mpi_options is not None and choose_mpi(None))

    def __getitem__(self, name: str) -> Proxy:
        return self._stewards[name].result()

    def on_each(self, work: Callable[[str, Proxy], _Result]) -> dict[str, _Result]:
        """At once on all hosts. An error is raised only when all have finished."""
        with ThreadPoolExecutor(len(self.names)) as pool:
            return dict(zip(self.names, pool.map(lambda name: work(name, self[name]), self.names)))

    def arrive(self, request: Request, job: Path) -> dict[str, Any]:
        def arrive(name: str, steward: Proxy) -> Any:
            machine = next(host for host in self._placed if self.names.index(name) in host.ranks)
            neighbours = self.names[machine.ranks.start : machine.ranks.stop]
            return steward.arrive(request, name, job, neighbours, not machine.is_local)

        return self.on_each(arrive)

    def terminate(self) -> None:
        """From any thread. Calls that are under way raise `LinkLost`."""
        self._dismissed.set()
        self._launch.terminate()

    def close(self) -> None:
        self.terminate()
        self._launching.join()

    def on_output(self, rank: int, stream: str, text: bytes) -> None:
        self._log.add(self, f"[{self.names[rank]}]<{stream}>:", text)

    def on_exit(self, rank: int, status: int, last_words: str) -> None:
        if not self._dismissed.is_set():
            name = self.names[rank]
            self.loss = (
                self.loss or f"lost the host {name}, whose steward ended. {last_words[-500:]}"
            )

    def _run(self) -> None:
        try:
            self._launch.run()
        except Terminated:
            pass
        except (JobFailed, OSError, ValueError) as error:
            if not self._dismissed.is_set():
                self.loss = self.loss or str(error)
        finally:
            self._dismissed.set()
            self._switchboard.close()
            for steward in self._stewards.values():
                if not steward.done():
                    steward.set_exception(LinkLost("the hosts did not start"))
            if self.loss:
                self._on_trouble("lost")

    def _answer(self, connection: Connection) -> None:
        kind, *details = connection.recv()
        if kind == "steward":
            name = self.names[details[0]]
            self._stewards[name].set_result(Proxy(connection, f"the host {name}"))
            self._launching.join()  # The connection lasts as long as this call.
        elif kind in ("disk", "store"):
            serve(connection, Disk() if kind == "disk" else Store())
        else:
            self._on_trouble(kind, *details)
