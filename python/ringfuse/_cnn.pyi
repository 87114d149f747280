import numpy as np
from numpy.typing import NDArray

from ._core import Communicator

class Model:
    def __init__(
        self, batch_size: int, seed: int, threads: int, communicator: Communicator | None, /
    ) -> None: ...
    def parameters(self) -> dict[str, NDArray[np.float32]]: ...
    def gradients(self) -> dict[str, NDArray[np.float32]]: ...
    def forward(self, images: NDArray[np.uint8], /) -> NDArray[np.float32]: ...
    def compute_gradients(
        self, images: NDArray[np.uint8], labels: NDArray[np.uint8], /
    ) -> float: ...
    def train_step(
        self,
        communicator: Communicator,
        images: NDArray[np.uint8],
        labels: NDArray[np.uint8],
        global_batch_size: int,
        learning_rate: float,
        momentum: float,
        /,
    ) -> tuple[float, float, float, float]: ...
