"""Makes a Keras optimizer distributed, through a subclass that Keras saves as the plain one."""

from __future__ import annotations

import functools
from typing import Any, Callable

from .._adapter.gradients import Options, check_sums
from .._adapter.keras_models import compiled_models
from ._framework import backend, is_keras_3, keras


class _CallableList(list[Any]):
    """`variables` is a method in some releases of Keras, and a property in others."""

    def __call__(self) -> list[Any]:
        return self


def variables_of(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def optimizers_of(model: Any) -> list[Any]:
    """A model with a `train_step` of its own may keep several."""
    compiled = getattr(model, "optimizer", None)
    kinds = keras.optimizers.Optimizer, type(compiled)
    members = [compiled, *(value for _, value in sorted(vars(model).items()))]
    return list({id(m): m for m in members if m is not None and isinstance(m, kinds)}.values())


class _Distributed:
    _new_stepper: Callable[[], Any]

    @functools.cached_property
    def _stepper(self) -> Any:
        """From the class, so that `type(optimizer).from_config` gives a distributed one too."""
        return type(self)._new_stepper()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Keras saves this class's name, so a saved model needs no Ringfuse."""
        return type(self).__bases__[-1]

    @property
    def variables(self) -> _CallableList:
        return _CallableList(variables_of(super()))

    def register_local_var(self, var: Any) -> None:
        """Keeps this variable's gradient on its rank."""
        self._stepper.keep_local(var)


def _inner(optimizer: Any) -> Any:
    """Inside a loss scaler."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def has_reduced(optimizer: Any) -> bool:
    inner: Any = _inner(optimizer)
    return issubclass(type(inner), _Distributed) and bool(inner._stepper.is_used)


def _models_with(optimizer: Any) -> list[Any]:
    return [
        model
        for model in compiled_models
        if any(_inner(each) is _inner(optimizer) for each in optimizers_of(model))
    ]


def _hooks_for(optimizer: Any) -> type:
    if is_keras_3(optimizer):
        from ._hooks_3 import Hooks

        return Hooks
    from . import _hooks_2

    return _hooks_2.Hooks if hasattr(optimizer, "aggregate_gradients") else _hooks_2.LegacyHooks


def _rebuilt(optimizer: Any) -> Any:
    """A new optimizer with the same settings, even those that its configuration lacks."""
    kind = optimizer.__class__
    stand_in = object.__new__(kind)
    vars(stand_in).update(vars(optimizer))
    # A script's own schedule seldom survives a configuration, so it is handed over as it is.
    if hasattr(optimizer, "_hyper"):  # From `keras.optimizers.legacy`.
        rates = vars(stand_in)["_hyper"] = dict(optimizer._hyper)
        key = "learning_rate"
    else:
        rates, key = vars(stand_in), "_learning_rate"
    schedule = {"learning_rate": rates[key]} if callable(rates.get(key)) else {}
    if schedule:
        rates[key] = keras.optimizers.schedules.ExponentialDecay(0, 1, 1)
    rebuilt = kind.from_config({**stand_in.get_config(), **schedule})
    for name in (
        vars(optimizer).keys() - vars(rebuilt).keys()
    ):  # As `exclude_from_weight_decay` sets.
        setattr(rebuilt, name, getattr(optimizer, name))
    return rebuilt


def distribute(optimizer: Any, options: Options, *devices: str) -> None:
    """In place. A loss scaler stays as it is, around its inner optimizer."""
    inner = _inner(optimizer)
    if options.passes_per_step > 1 and getattr(inner, "gradient_accumulation_steps", None):
        raise ValueError("give backward_passes_per_step or gradient_accumulation_steps, not both")
    if options.passes_per_step > 1 and is_keras_3(inner) and inner.use_ema:
        raise ValueError(  # Keras starts and overwrites the average by the step counter.
            "use_ema does not work with backward_passes_per_step; use gradient_accumulation_steps"
        )
    base, new_stepper = inner.__class__, functools.partial(backend().Stepper, options, *devices)
    stepper = new_stepper()  # It may refuse the options.
    members = {"__module__": "horovod._keras", "_new_stepper": staticmethod(new_stepper)}
    subclass = type(base.__name__, (_Distributed, _hooks_for(inner), base), members)
    vars(object)["__class__"].__set__(inner, subclass)  # Past our own property, if it has that.
    vars(inner)["_stepper"] = stepper
    if inner is not optimizer:
        optimizer.register_local_var = inner.register_local_var
    if keras.backend.backend() == "jax":
        backend().forget_traces()
    for model in _models_with(optimizer):
        if keras.backend.backend() == "tensorflow":
            backend().compile_around_collectives(model)
        model.train_function = None  # It was traced with the plain optimizer.


def wrap(optimizer: Any, options: Options, *devices: str) -> Any:
    backend()  # It refuses those that cannot train.
    if isinstance(optimizer, type):
        raise ValueError(f"expected a Keras optimizer, not its class: call {optimizer.__name__}()")
    if not (hasattr(optimizer, "apply_gradients") and hasattr(optimizer, "get_config")):
        raise ValueError(f"expected a Keras optimizer, not {type(optimizer).__name__}")
    check_sums(options.reduction.op, "a Keras optimizer", ValueError)
    has_state = getattr(optimizer, "built", None) or (
        not is_keras_3(optimizer) and len(variables_of(optimizer)) > 1
    )
    if not (has_state or hasattr(optimizer, "inner_optimizer") or _models_with(optimizer)):
        optimizer = _rebuilt(optimizer)
    distribute(optimizer, options, *devices)
    return optimizer
