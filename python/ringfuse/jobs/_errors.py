"""The errors of the job service, each with the code that SageMaker's API gives it."""


class BadRequest(ValueError):
    code = "ValidationException"


class NameInUse(BadRequest):
    code = "ResourceInUse"


class NoSuchJob(BadRequest):
    code = "ResourceNotFound"


class PlatformFault(Exception):
    """A host was lost, or did not start: the fault of neither the request nor the script."""
