from ringfuse.debugger import Collection, CollectionKeys  # noqa: F401
