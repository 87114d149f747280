from typing_extensions import TypeAlias

from ._core import Communicator

# By contestant: its microseconds, and its wrong elements.
Timings: TypeAlias = dict[str, tuple[float, int]]

def mpi_library() -> str: ...
def time_allreduce(communicator: Communicator, count: int, in_place: bool, /) -> Timings: ...
def time_gradients(communicator: Communicator, counts: list[int], /) -> Timings: ...
