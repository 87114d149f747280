"""What the hooks of all frameworks have in common, and the process's current one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from ..._base.values import as_list
from ..._rules.modes import modes
from ..._storage.event_file import load_tensorboard
from ..._storage.runs import refuse_if_finished
from ..._storage.store import StoreError
from .._config import Config, find_config, from_runner, is_enabled, parse
from .._selection import Label
from .._settings import (
    Collection,
    ReductionConfig,
    SaveConfig,
    SaveConfigMode,
    as_save_config,
    checked_mode,
)
from .._tensors import copy_of
from . import sessions
from .recorder import as_loss, guarded
from .sessions import Session

_Hook = TypeVar("_Hook", bound="BaseHook")

_current: BaseHook | None = None


class BaseHook:
    """Saves tensors to `out_dir`, a folder or an s3:// URI. docs/debugger.md has the arguments."""

    def __init__(
        self,
        out_dir: str | os.PathLike[str],
        export_tensorboard: bool = False,
        tensorboard_dir: str | os.PathLike[str] | None = None,
        dry_run: bool = False,
        reduction_config: ReductionConfig | None = None,
        save_config: SaveConfig | Mapping[modes, SaveConfigMode] | None = None,
        include_regex: str | Iterable[str] | None = None,
        include_collections: Iterable[str] | None = None,
        save_all: bool = False,
        include_workers: str = "one",
    ) -> None:
        config = Config(out_dir, include_workers=include_workers, dry_run=dry_run)  # type: ignore[arg-type]
        config.export_to_tensorboard(export_tensorboard, tensorboard_dir)
        if not isinstance(reduction_config, (ReductionConfig, type(None))):
            raise ValueError(
                f"reduction_config must be a ReductionConfig, not {reduction_config!r}"
            )
        selection = config.selection
        selection.save_config = as_save_config(save_config)
        selection.reduction_config = reduction_config
        selection.collection("default").include(include_regex or ())
        selection.include_named(as_list(include_collections) + ["all"] * bool(save_all))
        self._attach(_checked_session(config))

    @classmethod
    def create_from_json_file(
        cls: type[_Hook], json_file_path: str | os.PathLike[str] | None = None
    ) -> _Hook:
        """The default is SMDEBUG_CONFIG_FILE_PATH, or else the job's or the launcher's config."""
        body, hook = find_config(json_file_path), cls.__new__(cls)
        is_runners = body == from_runner()
        hook._attach(sessions.automatic() if is_runners else _checked_session(parse(body)))
        return hook

    def _attach(self, session: Session) -> None:
        self._session, self._recorder = session, session.recorder
        self.out_dir = session.recorder.config.out_dir
        set_hook(self)

    @property
    def mode(self) -> modes:
        step = self._recorder.step
        return self._recorder.mode or (step.mode if step else modes.GLOBAL)

    def set_mode(self, mode: modes) -> None:
        """For the steps from now on."""
        self._recorder.mode = checked_mode(mode)

    def get_collection(self, name: str, create: bool = True) -> Collection:
        selection = self._recorder.selection
        return selection.collection(name) if create else selection.collections[name]

    def get_collections(self) -> dict[str, Collection]:
        return dict(self._recorder.selection.collections)

    def save_scalar(
        self, name: str, value: Any, sm_metric: bool = False, timestamp: float | None = None
    ) -> None:
        """Saves `scalar/<name>` in this step, whatever the schedule."""
        if (array := copy_of(value)).size != 1 or array.dtype.kind == "c":
            raise TypeError(f"the scalar {name} must be one real number, not {value!r}")
        label = Label(f"scalar/{name}", ("sm_metrics" if sm_metric else "scalars",))
        _Script(self._session).save_scalar(label, array.reshape(1), timestamp)

    def save_tensor(
        self,
        tensor_name: str,
        tensor_value: Any,
        collections_to_write: str | Iterable[str] = "default",
    ) -> None:
        """Saves it in this step, if the step is in the schedule of one of those collections."""
        homes = tuple(as_list(collections_to_write))
        self._recorder.include(homes)
        self._save(Label(str(tensor_name), homes), tensor_value)

    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """For a loss or a metric that no module computes. "loss" in its name makes it a loss."""
        home = "losses" if "loss" in tensor_name.lower() else "metrics"
        self._save(Label(tensor_name, (home,)), tensor_value)

    def _save(self, label: Label, value: Any) -> None:
        _Script(self._session).save(label, value)

    def close(self) -> None:
        """Writes what is left, and ends the run. It also runs when Python exits."""
        self._recorder.close()
        if self is _current:
            del_hook()


class _Script:
    """The values that a script gives."""

    def __init__(self, session: Session) -> None:
        self.recorder = session.recorder

    @guarded
    def save_scalar(self, label: Label, array: Any, timestamp: float | None) -> None:
        step = self.recorder.step_for(label.name)
        self.recorder.save_always(label, array, timestamp)
        if "loss" in label.name.lower():
            self.recorder.add_loss(label.name, array.item())
        if (
            "sm_metrics" in label.homes
            and self.recorder.saves
            and "TRAINING_JOB_NAME" in os.environ
        ):
            # The job finds its metrics in the log.
            print(
                f"ringfuse metric {label.name}_{step.mode.name}={float(array.item())}", flush=True
            )

    @guarded
    def save(self, label: Label, value: Any) -> None:
        self.recorder.step_for(label.name)
        self.recorder.save(label, value)
        if "losses" in label.homes and (loss := as_loss(value)) is not None:
            self.recorder.add_loss(label.name, loss)


def _checked_session(config: Config) -> Session:
    if not config.dry_run:
        with contextlib.suppress(StoreError):  # The writer warns of it, and training goes on.
            refuse_if_finished(config.out_dir)
        if config.tensorboard_dir:
            load_tensorboard()
    return sessions.begin(config)


def set_hook(hook: BaseHook) -> None:
    """Makes it the one that `get_hook` gives. A new hook does that itself."""
    global _current
    if not isinstance(hook, BaseHook):
        raise TypeError(f"{hook!r} is no hook")
    _current = hook


def del_hook() -> None:
    """Forgets the current hook, without closing it."""
    global _current
    _current = None


def current_hook(kind: type[BaseHook], path: Any, create: bool) -> Any:
    if not is_enabled():
        return None
    if _current is None and (create or from_runner()):
        with contextlib.suppress(FileNotFoundError):
            kind.create_from_json_file(path)
    return _current
