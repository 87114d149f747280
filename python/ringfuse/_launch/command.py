"""A launcher that runs one command to its end, as `ringfuse run` does."""

from __future__ import annotations

import abc
import signal
from collections.abc import Callable

from .launcher import Launcher, Terminated


class CommandLauncher(Launcher, abc.ABC):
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

    def _end(self, number: int) -> None:
        self._is_ending = True
        try:
            self.stop_and_wait(list(self.ranks.values()), number, self._plan.grace_seconds)
        except KeyboardInterrupt:
            self.stop_ranks(self.ranks.values(), signal.SIGKILL, 0)
            raise
        finally:
            self.close(self._spawners_end_unaided())
