from ringfuse._compat.horovod import in_thread

__all__ = ["in_thread"]
