from ringfuse.torch import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
