"""Finds moments in backward: the end of a parameter's hooks, and of the program's whole pass."""

from __future__ import annotations

from typing import Callable

import torch

# These three are private, but DDP and FSDP rest on them too.
current_task = torch._C._current_graph_task_id
_current_node = torch._C._current_autograd_node
_engine = torch.autograd.Variable._execution_engine


def call_after_hooks(parameter: torch.Tensor, callback: Callable[[], None]) -> None:
    """From one of the hooks that follow a gradient's accumulation. The others may still edit it."""
    if len(parameter._post_accumulate_grad_hooks or ()) == 1:
        return callback()

    def after(*_: object) -> None:
        hook.remove()
        if current_task() == task:  # torch 2.1 may call it only in the next pass, or never.
            callback()

    task, hook = current_task(), _current_node().register_hook(after)


def call_at_end(callback: Callable[[], None]) -> None:
    """Calls `callback` when the outermost pass ends. Only a hook may call this.

    Reentrant checkpointing runs a pass of its own inside one node of the outer pass. Such a pass
    hands the callback on to a node that the outer one has yet to run.
    """

    def task_ended() -> None:
        outer = _current_node()
        following = [node for node, _ in getattr(outer, "next_functions", ()) if node is not None]
        if not following:
            callback()
            return

        def hand_on(_: object) -> None:
            hook.remove()
            call_at_end(callback)

        hook = following[0].register_prehook(hand_on)

    _engine.queue_callback(task_ended)
