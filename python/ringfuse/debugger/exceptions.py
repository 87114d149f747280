"""The errors of the trial reader and the rules, with smdebug's names."""

from __future__ import annotations

__all__ = [
    "InvalidWorker",
    "MissingCollectionFiles",
    "NoMoreData",
    "NoMoreProfilerData",
    "RuleEvaluationConditionMet",
    "SMDebugError",
    "StepNotYetAvailable",
    "StepUnavailable",
    "TensorUnavailable",
    "TensorUnavailableForStep",
]


class SMDebugError(Exception):
    """The base of the others."""


class MissingCollectionFiles(SMDebugError):
    """The run ended before any worker wrote to it."""


class InvalidWorker(SMDebugError):
    """The run has no such worker."""


class TensorUnavailable(SMDebugError):
    """No step has the tensor."""


class TensorUnavailableForStep(SMDebugError):
    """The step was saved without the tensor, or with its reductions alone."""


class StepUnavailable(SMDebugError):
    """Training has passed the step without saving it."""


class StepNotYetAvailable(SMDebugError):
    """Training has yet to reach the step."""


class NoMoreData(SMDebugError):
    """The run ended before the step."""


class NoMoreProfilerData(SMDebugError):
    """The run ended before the time that was asked for."""


class RuleEvaluationConditionMet(SMDebugError):
    """A rule has fired."""

    def __init__(self, rule_name: str, step: int, message: str = "") -> None:
        super().__init__(rule_name, step, message)
        self.rule_name, self.step, self._message = rule_name, step, message

    def __str__(self) -> str:
        return f"{self.rule_name} fired at step {self.step}. {self._message}".strip()
