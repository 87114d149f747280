"""Training jobs' requests and records, which are files under RINGFUSE_HOME."""
