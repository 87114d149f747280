import ringfuse._smddp.torch  # noqa: F401 - It registers the back end.
