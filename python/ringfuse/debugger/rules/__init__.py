"""The built-in rules, and the base class for your own. docs/debugger-rules.md describes them."""

from ._activations import DeadRelu, PoorWeightInitialization, SaturatedActivation
from ._data import CheckInputImages, ClassImbalance, Confusion, NLPSequenceRatio
from ._losses import LossNotDecreasing, Overfit, Overtraining
from ._ranks import NonFiniteSource, ReplicaDivergence, StalledTrainingRule
from ._rule import Rule, invoke_rule
from ._values import (
    AllZero,
    ExplodingTensor,
    SimilarAcrossRuns,
    TensorVariance,
    UnchangedTensor,
    VanishingGradient,
    WeightUpdateRatio,
)

__all__ = [
    "AllZero",
    "CheckInputImages",
    "ClassImbalance",
    "Confusion",
    "DeadRelu",
    "ExplodingTensor",
    "LossNotDecreasing",
    "NLPSequenceRatio",
    "NonFiniteSource",
    "Overfit",
    "Overtraining",
    "PoorWeightInitialization",
    "ReplicaDivergence",
    "Rule",
    "SaturatedActivation",
    "SimilarAcrossRuns",
    "StalledTrainingRule",
    "TensorVariance",
    "UnchangedTensor",
    "VanishingGradient",
    "WeightUpdateRatio",
    "invoke_rule",
]
