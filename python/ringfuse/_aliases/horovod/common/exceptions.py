from ringfuse import RingfuseError as HorovodInternalError
from ringfuse._horovod import HorovodVersionMismatchError
from ringfuse.elastic import HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]
