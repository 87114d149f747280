from ringfuse._horovod import in_thread

__all__ = ["in_thread"]
