"""XLA cannot compile a collective, so it compiles the parts of a Keras step on either side."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from .._adapter.gradients import is_shared
from .._adapter.keras_models import owner_of, remember_compiled_models
from .._capture.patching import wrap
from .._comm.process_sets import global_process_set
from ._tracing import unconverted

_STEPS = "train_step", "test_step", "predict_step"
# Grappler runs first, and would replace these by nodes that lack XLA's mark, and so cut a cluster
# in two. With no Grappler at all, each unused node would be a cluster of its own.
_REPLACED_BY_GRAPPLER = (
    *("Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2"),
    *("BiasAdd", "FusedBatchNormV3", "Add", "AddV2", "AddN", "Mul", "Exp"),
)
_WHY = "XLA cannot compile Ringfuse's collectives, which call back into Python"


def refuse_xla() -> None:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise NotImplementedError(
            f"{_WHY}. Use jit_compile=False here; a function that this one calls may have it on."
        )


def _is_distributed(optimizer: Any) -> bool:
    return hasattr(getattr(optimizer, "inner_optimizer", optimizer), "register_local_var")


def _keep_from_grappler(graph: Any) -> None:
    for node in graph.get_operations():
        if node.type in _REPLACED_BY_GRAPPLER:
            node._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
        elif node.type == "ShapeN":
            _fold_shapes(node)


def _fold_shapes(node: Any) -> None:
    """Grappler folds these even if told not to, into constants that lack the mark."""
    for tensor, shape in zip(node.inputs, node.outputs):
        if tensor.shape.is_fully_defined():
            constant = tf.constant(tensor.shape.as_list(), shape.dtype)
            for consumer in shape.consumers():
                for index in [i for i, each in enumerate(consumer.inputs) if each is shape]:
                    consumer._update_input(index, constant)


def _in_clusters(step: Callable[..., Any]) -> Callable[..., Any]:
    """XLA compiles what it can of the marked nodes: all but the collectives, in a usual step."""

    @unconverted
    def marked(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            return step(*args, **kwargs)
        with tf.xla.experimental.jit_scope():
            result = step(*args, **kwargs)
            _keep_from_grappler(tf.compat.v1.get_default_graph())
        return result

    marked.plain = step  # type: ignore[attr-defined]
    return marked


def compile_around_collectives(model: Any) -> None:
    """If Keras would compile the model's steps whole."""
    if not getattr(model, "jit_compile", False):
        return
    model.jit_compile = False
    for name in _STEPS:
        vars(model)[name] = _in_clusters(getattr(model, name))
    model.train_function = model.test_function = model.predict_function = None


def _compile(compile: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    for name in _STEPS:
        if hasattr(step := vars(model).get(name), "plain"):
            vars(model)[name] = step.plain
    result = compile(model, *args, **kwargs)
    own_step = type(model).train_step is not tf.keras.Model.train_step  # It may use a tape.
    if _is_distributed(model.optimizer) or (own_step and is_shared(global_process_set)):
        compile_around_collectives(model)
    return result


def guard_compile() -> None:
    """Wraps `Model.compile`, since an optimizer is never told of its model."""
    remember_compiled_models(tf.keras.Model)
    if tf.keras.backend.backend() == "tensorflow":
        wrap(owner_of(tf.keras.Model, "compile"), "compile", _compile)
