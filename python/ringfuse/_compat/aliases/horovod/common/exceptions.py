from ringfuse import RingfuseError as HorovodInternalError
from ringfuse._compat.horovod import HorovodVersionMismatchError
from ringfuse.elastic import HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]
