"""A launcher that runs one command to its end, as `ringfuse run` does."""

from __future__ import annotations

import abc
import os
import signal
from collections.abc import Callable

from .launcher import Launcher, Terminated
from .plan import Plan
from .ranks import Rank

_SECONDS_FOR_INIT = 10
_MOST_NAMED = 8


class CommandLauncher(Launcher, abc.ABC):
    _RANK = "rank"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._called_init: set[int] = set()

    @abc.abstractmethod
    def _watch(self) -> Callable[[], BaseException] | None:
        """Runs the ranks. A failure is settled now, but worded once all their output is in."""

    @abc.abstractmethod
    def _results(self) -> list[bytes]: ...

    @abc.abstractmethod
    def _spawners_end_unaided(self) -> bool: ...

    def run(self) -> list[bytes]:
        """Returns each rank's result, if the plan is a call. No process is left, come what may."""
        number: int = signal.SIGTERM
        try:
            failure = self._watch()
        except (KeyboardInterrupt, Terminated) as interruption:
            number = interruption.number if isinstance(interruption, Terminated) else signal.SIGINT
            raise
        finally:
            self._end(number)
        if failure is not None:
            raise failure()
        return self._results()

    def terminate(self, number: int) -> None:
        """From any thread, or a signal's handler: `run` ends the ranks, and raises `Terminated`."""

        def interrupt() -> None:
            if not self._is_ending:
                raise Terminated(number)
            if number == signal.SIGINT:  # A scheduler may repeat itself, but a person means it.
                self.stop_ranks(self.ranks.values(), signal.SIGKILL, 0)

        self._events.put(interrupt)

    def _on_init(self, rank: Rank) -> None:
        if not self._called_init:
            self._after(_SECONDS_FOR_INIT, self._name_those_before_init)
        self._called_init.add(rank.number)

    def _name_those_before_init(self) -> None:
        """Until its `init`, a rank sends no heartbeat, so a frozen one would hold all up unseen."""
        late = [
            f"{self._RANK} {number} on {rank.agent.hostname}"
            for number, rank in self.ranks.items()
            if rank.is_running and number not in self._called_init
        ]
        if late and not self._is_ending:
            names = ", ".join(late[:_MOST_NAMED]) + (" and more" if late[_MOST_NAMED:] else "")
            line = (
                f"ringfuse: {_SECONDS_FOR_INIT} s after the first init, none has come from {names}"
            )
            self._output.from_spawner("", os.fsencode(f"{line}: it is slow to start, or frozen\n"))

    def _end(self, number: int) -> None:
        self._is_ending = True
        try:
            self.stop_and_wait(list(self.ranks.values()), number, self._plan.grace_seconds)
        except KeyboardInterrupt:
            self.stop_ranks(self.ranks.values(), signal.SIGKILL, 0)
            raise
        finally:
            self.close(self._spawners_end_unaided())
