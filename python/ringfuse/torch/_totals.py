"""Keeps a gradient that has been summed over the ranks from being summed over them again.

When backward adds to such a total, every rank holds a copy of it, so each keeps only its share.
An average needs none of this. The record belongs to the parameter, which optimizers may share.
"""

from __future__ import annotations

import weakref

from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary


class _Total:
    def __init__(self, parameter: Tensor) -> None:
        self.copies = 0  # How many ranks hold the total, or 0 if the gradient is no total.
        self.before: Tensor | None = None
        self.scope = ""  # Of the optimizer that reduced it.
        self.seen: tuple[weakref.ref[Tensor], int] | None = None  # The gradient, and its version.
        reference = weakref.ref(parameter)

        # This changes nothing yet, since `autograd.grad` calls it too and leaves `.grad` alone.
        def remember(_: Tensor) -> None:
            gradient = getattr(reference(), "grad", None) if self.copies else None
            self.before = None if gradient is None else gradient.detach().clone()

        parameter.register_hook(unserializable_hook(remember))  # type: ignore[no-untyped-call]


_totals = WeakIdKeyDictionary()


def mark(parameter: Tensor, copies: int, scope: str) -> None:
    """Notes that `copies` ranks now hold the parameter's total; 0 forgets that."""
    if copies and parameter.requires_grad and parameter not in _totals:
        _totals[parameter] = _Total(parameter)
    if parameter in _totals:
        _totals[parameter].copies, _totals[parameter].scope = copies, scope
        note_gradient(parameter)


def note_gradient(parameter: Tensor) -> None:
    """Also after a step, which may have written to it."""
    gradient = parameter.grad
    if gradient is not None and parameter in _totals:
        _totals[parameter].seen = weakref.ref(gradient), gradient._version


def reducer_of_untouched(parameter: Tensor) -> str | None:
    """The scope that made the total, unless the script has visibly set a gradient since."""
    total, gradient = _totals.get(parameter), parameter.grad  # type: ignore[no-untyped-call]
    if total is None or total.seen is None or gradient is None:
        return None
    reference, version = total.seen
    return total.scope if reference() is gradient and gradient._version == version else None


def keep_share(parameter: Tensor, added_to: bool) -> None:
    """Shrinks the total within the gradient, which backward has just `added_to` or left alone."""
    total = _totals.get(parameter)  # type: ignore[no-untyped-call]
    if total is None or not total.copies:
        return
    gradient, copies, before = parameter.grad, total.copies, total.before
    total.copies, total.before = 0, None
    if gradient is None:
        return
    if not added_to:
        parameter.grad = gradient / copies
    elif before is not None:
        parameter.grad = gradient - before * (1 - 1 / copies)
