"""What Keras 3 lacks under the strategies that span hosts. tf-keras needs none of it."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from .._adapter.keras_models import owner_of
from .._capture.patching import wrap


def _has_keras_3() -> bool:
    return hasattr(tf.keras, "ops") and tf.keras.backend.backend() == "tensorflow"


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    def reduce(self, reduce_op: Any, value: Any, axis: int | None) -> Any:
        """Keras 3 averages its logs along an axis that they, as scalars, do not have."""
        first = self.experimental_local_results(value)[0]
        is_scalar = tf.is_tensor(first) and first.shape.rank == 0
        return super().reduce(reduce_op, value, None if is_scalar and axis == 0 else axis)


def _build_from_one_replica(
    build: Callable[..., Any], model: Any, iterator: Any = None, data_batch: Any = None
) -> Any:
    """Keras wants only a batch's shapes, but would average it, which fails for a nested one."""
    strategy = model.distribute_strategy
    if iterator is not None and isinstance(strategy, MultiWorkerMirroredStrategy):
        for *_, batches in iterator:
            iterator, data_batch = None, strategy.experimental_local_results(next(batches))[0]
            break
    return build(model, iterator, data_batch)


def multi_worker_strategy() -> Any:
    if not _has_keras_3():
        return tf.distribute.MultiWorkerMirroredStrategy()
    name = "_maybe_symbolic_build"
    wrap(owner_of(tf.keras.Model, name), name, _build_from_one_replica)
    return MultiWorkerMirroredStrategy()


def _unless_on_servers(method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy):
        raise NotImplementedError(
            f"Keras 3's {method.__name__} cannot run under parameter_server, since it never hands "
            "a step to a worker. Use tf-keras, with TF_USE_LEGACY_KERAS=1, or a custom loop with a "
            "ClusterCoordinator; or use multi_worker_mirrored_strategy"
        )
    return method(model, *args, **kwargs)


def refuse_fit() -> None:
    """Keras 3 reads the data and runs each step where it is called, which there is the chief."""
    for name in ("fit", "evaluate") if _has_keras_3() else ():
        wrap(owner_of(tf.keras.Model, name), name, _unless_on_servers)
