from ringfuse._smddp.torch import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
