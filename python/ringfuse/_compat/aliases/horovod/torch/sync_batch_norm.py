from ringfuse.torch import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
