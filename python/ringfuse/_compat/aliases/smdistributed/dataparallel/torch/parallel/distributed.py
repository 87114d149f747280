from ringfuse._compat.smddp.torch import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
