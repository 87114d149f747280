import ringfuse._compat.smddp.torch  # noqa: F401 - It registers the back end.
