from ringfuse.elastic import ObjectState, State

__all__ = ["ObjectState", "State"]
