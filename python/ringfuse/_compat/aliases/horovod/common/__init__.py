from . import exceptions, process_sets, util  # noqa: F401
