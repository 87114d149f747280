"""The reference model: a small CNN on oneDNN, trained across ranks."""

from ._data import Dataset, load_fashion_mnist, synthetic_dataset
from ._model import Model
from ._training import TrainingResult, train

__all__ = ["Dataset", "Model", "TrainingResult", "load_fashion_mnist", "synthetic_dataset", "train"]
