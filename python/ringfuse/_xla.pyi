from ._core import Communicator

on_cpu: object
on_gpu: object

def set_communicator(process_set: int, communicator: Communicator | None, /) -> None: ...
