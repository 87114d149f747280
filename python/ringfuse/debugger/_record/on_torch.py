"""Feeds a run from PyTorch. Its hooks are the global ones, so a model carries nothing of ours."""

from __future__ import annotations

import collections
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ..._capture.patching import wrap
from ..._capture.torch import is_compiling, listeners, patch_torch
from ..._rules.modes import modes
from .._selection import Label
from .._tensors import local_part
from .recorder import guarded
from .sessions import Session
from .torch_activations import Activations
from .torch_shards import Shards

Named = Iterable[tuple[str, nn.Parameter]]

_BACKWARD = nn.Module()  # Stands for the running root while checkpointed parts run again.
_LOSS = Label("loss_output_0", ("losses",))
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def feed_of(session: Session) -> TorchFeed:
    if TorchFeed not in session.feeds:
        session.feeds[TorchFeed] = TorchFeed(session)
    feed: TorchFeed = session.feeds[TorchFeed]
    return feed


def _unwrapped(module: nn.Module) -> Any:
    while (inner := module._modules.get("_orig_mod")) or isinstance(module, _WRAPPERS):
        module = inner or module.module  # type: ignore[assignment]
    return module


def _is_loading() -> bool:
    """A loader's worker has its parent's rank, so its files would replace those of the run."""
    return torch.utils.data.get_worker_info() is not None


def _is_real_pass() -> bool:
    """Under these, tensors have no values, or reading them would spoil what is being recorded."""
    return not (
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]
    )


@functools.lru_cache(1 << 16)
def _labels(name: str, is_trained: bool) -> tuple[Label, Label]:
    """Of a parameter and of its gradient."""
    home = "biases" if "bias" in name.rpartition(".")[2] else "weights"
    return Label(name, (home,), "" if is_trained else "frozen"), Label(
        f"gradient/{name}", ("gradients",)
    )


class _Kinds(dict[type, bool]):
    """Whether a type of module is a loss."""

    def __missing__(self, kind: type) -> bool:
        self[kind] = issubclass(kind, nn.modules.loss._Loss) or kind.__name__.endswith("Loss")
        return self[kind]


class TorchFeed:
    def __init__(self, session: Session) -> None:
        self.recorder, self._session, self._watch = session.recorder, session, session.watch
        self._finds_roots = self._finds_losses = session.is_automatic
        self._names = weakref.WeakKeyDictionary[
            nn.Module, str
        ]()  # "" for a module that is no root.
        self._name_counts = collections.Counter[str]()
        self._losses = weakref.WeakSet[nn.Module]()
        self._is_loss = _Kinds()
        self._running: nn.Module | None = None
        self._activations: Activations | None = None
        self._roots: list[weakref.ref[nn.Module]] = []  # Those of this step.
        self._loss: Callable[[], Any] | None = None  # A weak reference to this step's.
        self._has_gone_back = self._compares = self._is_scaled = False
        self._gives_losses = False  # Whether an evaluation will, with no loss module.
        self._gradient_hooks: list[Any] = []
        self._shards = Shards(self._watch)
        if self.recorder.is_on:
            self._install()

    def add_root(self, module: nn.Module) -> None:
        if self._finds_roots:
            self._finds_roots = False
            self._names.clear()
            self._name_counts.clear()
        if not self._names.get(root := _unwrapped(module)):
            self._names[root] = self._new_name(root)

    def add_loss(self, module: nn.Module) -> None:
        self._losses.add(module)
        self._is_loss[type(module)] = True

    def _install(self) -> None:
        _patch_once()
        listeners.insert(0, self)  # So that the profiler's time for backward leaves ours out.
        before = register_module_forward_pre_hook(self._before)
        after = register_module_forward_hook(self._after, always_call=True)
        ending = before.remove, after.remove, self._unhook_gradients, lambda: listeners.remove(self)
        self.recorder.on_close += ending

    # These two run for every module, so they do little.
    def _before(self, module: nn.Module, inputs: Any) -> None:
        if is_compiling():
            return
        if self._running is None or self._running is module:
            self._enter(module, inputs)
        elif self._activations:
            self._activations.before(module, inputs)

    def _after(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        if is_compiling():
            return
        if self._activations:
            self._activations.after(module, outputs)
        if self._shards.paths and self._running is not None and module in self._shards.paths:
            self._on_unsharded(module)
        if module is self._running:
            self._leave()
            self._on_result(outputs)
        elif self._is_loss[type(module)] and self._running is not _BACKWARD:
            self._on_loss_module(module, inputs, outputs)

    def _new_name(self, root: nn.Module) -> str:
        name = type(root).__name__
        self._name_counts[name] += 1
        return name if (count := self._name_counts[name]) == 1 else f"{name}{count}"

    def _name_of(self, root: nn.Module) -> str:
        if (name := self._names.get(root)) is None:
            is_keras = hasattr(root, "trainable_weights")  # Its callback sees those.
            is_model = not (is_keras or self._is_loss[type(root)]) and any(
                True for _ in root.parameters()
            )
            name = self._names[root] = (
                self._new_name(root) if self._finds_roots and is_model else ""
            )
        return name

    @guarded
    def _enter(self, module: nn.Module, inputs: Any) -> None:
        self._leave()  # An interrupt skips the hook after a pass.
        root, recorder = _unwrapped(module), self.recorder
        if self._session.is_fitting or not (name := self._name_of(root)) or not _is_real_pass():
            return
        if _is_loading():
            return
        self._running = module
        phase = modes.TRAIN if root.training and torch.is_grad_enabled() else modes.EVAL
        is_repeat = (reference := weakref.ref(root)) in self._roots
        if not self._continues_step(phase, is_repeat):
            self._begin_step(phase, module)
        elif is_repeat:
            return
        self._roots.append(reference)
        self._shards.find_in(root, name)
        if self._compares and phase is modes.TRAIN:
            self._watch.compare(self._trained(root))
        if recorder.due:
            self._save_parameters(root.named_parameters(), f"{name}_", phase)
            if Activations.may_be_wanted(recorder):
                self._trace(module, root, inputs, phase)

    def _continues_step(self, phase: modes, is_repeat: bool) -> bool:
        """Several models may share a step, and so may the calls of a cell that was only found."""
        step = self.recorder.step
        if not step or not self._roots or self._has_gone_back:
            return False
        if step.mode is not (self.recorder.mode or step.mode):
            return False
        if not is_repeat:
            return step.phase is modes.TRAIN or phase is modes.EVAL
        return self._finds_roots and step.phase is phase is modes.TRAIN and not self._loss

    def _begin_step(self, phase: modes, module: nn.Module) -> None:
        recorder, watch, is_first = self.recorder, self._watch, not self.recorder.step
        self._unhook_gradients()
        recorder.begin_step(phase, recorder.mode or (phase if self._finds_roots else modes.GLOBAL))
        self._compares = phase is modes.TRAIN and watch.begin_training_step()
        self._roots, self._loss, self._has_gone_back = [], None, False
        self._shards.begin_step()
        watch.weights, watch.gradients = self._weights, self._gradients
        if is_first:
            _watch_lightnings_logs()
        if is_first and isinstance(module, nn.parallel.DistributedDataParallel):
            group = module.process_group
            if not hasattr(group._get_backend(torch.device(module.device_type)), "communicator"):
                backend = torch.distributed.get_backend(group)
                recorder.tell(f"allreduces are not watched for NaNs, since they run on {backend}")

    @guarded
    def _on_unsharded(self, module: nn.Module) -> None:
        """FSDP2's parameters are whole only while their module runs."""
        if self._running is _BACKWARD or not (step := self.recorder.step):
            return
        if self._shards.is_new(module):
            self._shards.watch_gradients(module)
        if self.recorder.due:
            self._save_parameters(self._shards.whole_in(module), "", step.phase)

    def _save_parameters(self, parameters: Named, prefix: str, phase: modes) -> None:
        recorder = self.recorder
        for path, parameter in parameters:
            if nn.parameter.is_lazy(parameter):
                continue
            weight, gradient = _labels(prefix + path, parameter.requires_grad)
            recorder.save(weight, parameter)
            if phase is modes.TRAIN and parameter.requires_grad and recorder.wants(gradient):
                hook = functools.partial(self._on_gradient, gradient)
                self._gradient_hooks.append(parameter.register_hook(hook))  # type: ignore[no-untyped-call]

    def _trace(self, module: nn.Module, root: nn.Module, inputs: Any, phase: modes) -> None:
        if any("_orig_mod" in each._modules for each in module.modules()):
            self.recorder.tell("activations inside torch.compile are not saved: they never exist")
            return
        name = self._names[root]
        prefix = "" if len(self._roots) == 1 else f"{name}."
        paths = {part: prefix + path if path else name for path, part in root.named_modules()}
        self._activations = Activations(self.recorder, paths)
        self._activations.before(module, inputs)
        if phase is modes.TRAIN:  # In evaluation a mode would turn off fused attention.
            self._activations.watch_functions()

    def _leave(self) -> None:
        if self._activations:
            self._activations.finish()
        self._running = self._activations = None

    def _unhook_gradients(self) -> None:
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    @guarded
    def _on_gradient(self, label: Label, gradient: torch.Tensor) -> None:
        self.recorder.save(label, gradient)

    @guarded
    def _on_loss_module(self, module: nn.Module, inputs: Any, loss: Any) -> None:
        is_wanted = self._finds_losses or self._running is not None or module in self._losses
        if not is_wanted or not self._has_step(loss):
            return
        name = type(module).__name__
        if self.recorder.due:
            for index, (value, role) in enumerate(zip(inputs, ("predictions", "labels"))):
                self.recorder.save(Label(f"{name}_input_{index}", ("outputs",), role), value)
        is_sum = getattr(module, "reduction", None) == "sum" and inputs and inputs[0].ndim
        self._record_loss(
            Label(f"{name}_output_0", ("losses",)), loss, len(inputs[0]) if is_sum else 1
        )

    @guarded
    def _on_result(self, outputs: Any) -> None:
        """Hugging Face's models return their loss. In training, what is differentiated counts."""
        if isinstance(outputs, Mapping) and "loss" in outputs:
            self.on_named_value("loss", outputs["loss"])

    @guarded
    def on_named_value(self, name: Any, value: Any) -> None:
        step = self.recorder.step
        if self._finds_losses and step and "loss" in str(name).lower():
            self._gives_losses = True
            if step.phase is modes.EVAL and not self._loss and self._has_step(value):
                self._record_loss(_LOSS, value)

    def _has_step(self, loss: Any) -> bool:
        is_ours = bool(self._roots) and not self._session.is_fitting
        return is_ours and isinstance(loss, torch.Tensor) and _is_real_pass() and not loss.is_meta

    def _record_loss(self, label: Label, loss: torch.Tensor, rows: int = 1) -> None:
        self._loss, loss = weakref.ref(loss), local_part(loss)
        if self.recorder.due:
            self.recorder.save(label, loss)
        if self.recorder.saves:
            is_plain = loss.is_cpu and loss.ndim == 0
            value = loss.item() if is_plain else loss.detach().float().mean()
            self.recorder.add_loss(label.name, value / rows if rows > 1 else value)

    @guarded
    def on_objective(self, loss: Any) -> None:
        """What the script differentiates, before any scaling."""
        if not self._finds_losses or not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            return
        if self._has_step(loss) and (not self._loss or self._loss() is not loss):
            if not (self._loss or self._has_gone_back or self._gives_losses):
                self.recorder.tell(
                    "the loss is saved for training, but not for evaluation: that needs a loss "
                    "module such as nn.CrossEntropyLoss, or the hook's record_tensor_value"
                )
            self._record_loss(_LOSS, loss)
        elif not self._roots and not self._session.is_fitting and not self.recorder.step:
            self.recorder.tell(
                "no model's forward pass was seen, so nothing of it is saved. The model must be an "
                "nn.Module that is called as model(x), outside compiled and scripted functions"
            )

    def on_scaling(self, loss: Any) -> None:
        self._is_scaled = True
        self._watch.note_loss_scaler()
        self.on_objective(loss)

    def begin_backward(self, roots: Any) -> nn.Module | None:
        running = self._running
        if not self._is_scaled and running is not _BACKWARD:
            self.on_objective(roots[0] if isinstance(roots, (list, tuple)) and roots else roots)
        self._running, self._has_gone_back = _BACKWARD, True
        return running

    def end_backward(self, running: nn.Module | None) -> None:
        self._running = running

    def _trained(self, root: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
        if "FullyShardedDataParallel" not in type(root).__name__:  # Its ranks hold different parts.
            for path, parameter in root.named_parameters():
                if parameter.requires_grad and type(parameter) is nn.Parameter:
                    yield f"{self._names[root]}_{path}", parameter

    def _weights(self) -> list[tuple[str, nn.Parameter]]:
        roots = [root for reference in self._roots if (root := reference()) is not None]
        return [pair for root in roots for pair in self._trained(root)]

    def _gradients(self) -> list[tuple[str, torch.Tensor]]:
        named = reversed(self._weights()) if self._has_gone_back else ()
        held = [(name, each.grad) for name, each in named if each.grad is not None]
        return [(f"gradient/{name}", each) for name, each in (*self._shards.non_finite, *held)]


def _scale(original: Any, scaler: Any, outputs: Any) -> Any:
    if not is_compiling() and scaler.is_enabled():
        for feed in listeners:
            if isinstance(feed, TorchFeed):
                feed.on_scaling(outputs)
    return original(scaler, outputs)


def _log(original: Any, module: Any, name: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    for feed in () if is_compiling() else listeners:
        if isinstance(feed, TorchFeed):
            feed.on_named_value(name, value)
    return original(module, name, value, *args, **kwargs)


@functools.cache
def _watch_lightnings_logs() -> None:
    """A script for Lightning logs its evaluation's loss, and may compute it in any way."""
    for package in "lightning.pytorch", "pytorch_lightning":
        if package in sys.modules:
            wrap(sys.modules[package].LightningModule, "log", _log)


@functools.cache
def _patch_once() -> None:
    wrap(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler, "scale", _scale)
    patch_torch()
