from ringfuse.tensorflow import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]
