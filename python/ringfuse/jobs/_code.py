"""Gathers a job's code in one folder, and says how its entry point runs."""

from __future__ import annotations

import codecs
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._base.spelling import nearest
from .._job_store.errors import BadRequest
from .._job_store.request import Request
from .._storage.store import Store, is_local
from ._archives import names_in, unpack

_ARCHIVE = re.compile(r".*\.(tar|tar\.(gz|bz2|xz)|tgz)", re.IGNORECASE)
_FIELD = "HyperParameters.sagemaker_"


def code_uri(request: Request) -> str | None:
    """With no submit directory, the program is a file of its own."""
    if "submit_directory" in request.settings or "program" not in request.settings:
        return request.settings.get("submit_directory")
    return os.path.abspath(request.folder / str(request.settings["program"]))


def program_of(request: Request) -> str | None:
    """Its path within the code."""
    if (program := request.settings.get("program")) is None:
        return None
    if "submit_directory" not in request.settings:
        return os.path.basename(str(program))
    for prefix in (request.settings["submit_directory"], "/opt/ml/code"):
        program = program.removeprefix(f"{prefix}/")
    return str(os.path.normpath(program))


def gather_code(request: Request, folder: Path, home: Path) -> None:
    """What lies in `home`, or where the job's results go, is no part of it."""
    stored = [request.body["OutputDataConfig"]["S3OutputPath"]]
    stored += [synced.uri for synced in request.synced_folders().values()]
    left_out = [os.path.realpath(path) for path in (home, *filter(is_local, stored))]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    if uri := code_uri(request):
        field = "submit_directory" if "submit_directory" in request.settings else "program"
        _fetch(field, uri, folder, left_out, may_unpack=True)
    for uri in request.settings.get("dependencies", []):
        within = folder / os.path.basename(uri) if os.path.isdir(uri) else folder
        _fetch("dependencies", uri, within, left_out, may_unpack=False)
    if program := program_of(request):
        _check_program(folder, program)


def _fetch(field: str, uri: str, folder: Path, left_out: Sequence[str], may_unpack: bool) -> None:
    def ignored(parent: str, names: list[str]) -> list[str]:
        here = os.path.realpath(parent)
        return [
            path.name
            for path in (Path(here, name) for name in names)
            if path.name in (".git", "__pycache__")
            or not (path.is_file() or path.is_dir())
            or str(path.resolve()) in left_out
            or Path(here).is_relative_to(path.resolve())  # A link to a folder above.
            or (path / "pyvenv.cfg").exists()
        ]

    if os.path.isdir(uri):
        shutil.copytree(uri, folder, ignore=ignored, dirs_exist_ok=True)
        for path in [folder, *folder.rglob("*/")]:  # The original may be read-only.
            path.chmod(path.stat().st_mode | 0o200)
    elif not (files := Store().select(uri)):
        raise BadRequest(f"{_FIELD}{field} is {uri}, which does not exist")
    elif may_unpack and list(files.values()) == [uri] and _ARCHIVE.fullmatch(uri):
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            Store().download(files, Path(scratch))
            try:
                unpack(Path(scratch, *files), folder)
            except ValueError as error:
                raise BadRequest(f"{_FIELD}{field} cannot be unpacked: {error}") from None
    else:
        Store().download(files, folder)


def _check_program(folder: Path, program: str) -> None:
    files = [name for name, is_folder in names_in(folder).items() if not is_folder]
    if _is_module(folder, program):
        return
    if program not in files:
        raise BadRequest(
            f"{_FIELD}program is {program}, which is not in the code{nearest(program, files)}"
        )
    if not program.endswith(".py"):
        with (folder / program).open("rb") as file:
            line = file.readline(4096)
        if line.startswith(codecs.BOM_UTF8) or line.endswith(b"\r\n"):
            raise BadRequest(
                f"{_FIELD}program is {program}, which a shell cannot run: save it with LF line "
                "ends, not CRLF, and with no BOM"
            )


def _is_module(folder: Path, program: str) -> bool:
    return not program.endswith(".sh") and (folder / "setup.py").is_file()


def pip_arguments(folder: Path) -> list[str]:
    """What to install before the script runs, from within `folder`."""
    needs = {"requirements.txt": ["--requirement", "requirements.txt"], "setup.py": ["."]}
    return [word for name, words in needs.items() if (folder / name).is_file() for word in words]


def entry_command(folder: Path, program: str, python: str) -> list[str]:
    if _is_module(folder, program):
        return [python, "-m", program.removesuffix(".py").replace("/", ".")]
    if program.endswith(".py"):
        return [python, f"./{program}" if program.startswith("-") else program]
    (folder / program).chmod(0o755)
    # The shell only runs a file that lacks a `#!`. It never sees the arguments as its own text.
    return ["/bin/sh", "-c", 'exec "$0" "$@"', f"./{program}"]
