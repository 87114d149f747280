"""A host's own folder in a job's record: its /opt/ml, and the namespace that shows it there."""

from __future__ import annotations

import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..._job_store.request import ML_ROOT
from . import namespace
from .script_mode import FOLDERS


def real_path(job: Path, host: str, path: str) -> Path:
    """Where a path of that host's script leads, outside its namespace."""
    plain, base = Path(os.path.normpath(path)), job / "hosts" / host / "ml"
    return base / plain.relative_to(ML_ROOT) if plain.is_relative_to(ML_ROOT) else plain


class HostFolder:
    def __init__(self, job: Path, host: str) -> None:
        self._job = job
        self.path = job / "hosts" / host
        self.base = self.path / "ml"
        # Within the namespace this is read-only. Outside, it is a link to /.
        self.read_only_view = self.path / "view/root"
        self.namespaces: list[int] = []
        self.earlier: Path | None = None  # What an earlier attempt has left.
        job.mkdir(0o700, parents=True, exist_ok=True)
        if self.path.exists():
            self.remove_copies()
            names = (self.path.with_name(f"{host}.attempt-{n}") for n in itertools.count(1))
            self.earlier = self.path.rename(next(name for name in names if not name.exists()))
        for folder in FOLDERS:
            (self.base / folder).mkdir(parents=True, exist_ok=True)

    @property
    def root(self) -> str:
        """Where the script sees `base`."""
        return ML_ROOT if self.namespaces else str(self.base)

    def real(self, path: str) -> Path:
        return real_path(self._job, self.path.name, path)

    def make_namespace(self, addresses: Mapping[str, str], with_view: bool) -> str:
        """Returns why that was denied, if it was."""
        hosts_file, view = self.path / "hosts", self.read_only_view.parent
        names = "".join(f"{address} {name}\n" for name, address in addresses.items())
        hosts_file.write_bytes(Path("/etc/hosts").read_bytes() + f"\n{names}".encode())
        if with_view:
            view.mkdir()
            self.read_only_view.symlink_to("/")
        arguments = self.base, hosts_file, view if with_view else ""
        command = [sys.executable, "-IS", namespace.__file__, *map(str, arguments)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as maker:
            assert maker.stdout is not None
            if (answer := maker.stdout.readline()) != b"\n":
                return answer.decode(errors="replace").strip() or "its helper ended"
            for kind in ("user", "mnt"):
                theirs = f"/proc/{maker.pid}/ns/{kind}"
                if not os.path.samefile(theirs, f"/proc/self/ns/{kind}"):
                    self.namespaces.append(os.open(theirs, os.O_RDONLY))
        return ""

    def remove_copies(self, more: Iterable[Path] = ()) -> None:
        """The inputs and the packages, which can be had again."""
        for path in (
            *more,
            self.base / "input/data",
            self.path / "environment",
            self.path / "view",
        ):
            shutil.rmtree(path, ignore_errors=True)
