from ringfuse import run

__all__ = ["run"]
