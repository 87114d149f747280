"""The errors of the job service, each with the code that SageMaker's API gives it."""

from .._storage.disk import FileChanged
from .._storage.store import StoreError


class BadRequest(ValueError):
    code = "ValidationException"


class NameInUse(BadRequest):
    code = "ResourceInUse"


class NoSuchJob(BadRequest):
    code = "ResourceNotFound"


class PlatformFault(Exception):
    """A host was lost, or did not start: the fault of neither the request nor the script."""


# The errors that keep their kind between a host and the supervisor, the narrowest first.
CROSSING_ERRORS = (StoreError, FileChanged, FileNotFoundError, OSError, ValueError, ImportError)
