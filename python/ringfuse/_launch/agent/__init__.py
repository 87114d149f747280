"""The one process that runs a job's ranks on a host, and leaves none of theirs behind."""
