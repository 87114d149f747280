"""Training that goes on when ranks die or come, with the interface of `horovod.common.elastic`."""

from ._loop import run
from ._state import HostsUpdatedInterrupt, ObjectState, State

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "run"]
