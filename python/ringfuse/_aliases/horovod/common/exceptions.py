from ringfuse import RingfuseError as HorovodInternalError
from ringfuse._horovod import HorovodVersionMismatchError, HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]
