"""A job's own Python environment, which sees the packages of the one that started the job."""

from __future__ import annotations

import importlib.util
import site
import subprocess
import sys
import venv
from pathlib import Path


def install(environment: Path, pip_arguments: list[str], code: Path) -> None:
    venv.create(environment, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
    inherited = [folder for folder in [site.getusersitepackages()] if folder in sys.path]
    [packages] = environment.glob("lib/python*/site-packages")
    # Not a plain list of folders, whose own .pth files would be passed over.
    lines = [f"import site; site.addsitedir({f!a})\n" for f in inherited + site.getsitepackages()]
    (packages / "ringfuse-inherited.pth").write_text("".join(lines))

    pip = [str(environment / "bin/python"), "-m", "pip", "install", "--disable-pip-version-check"]
    ended = subprocess.run(
        [*pip, "--no-input", *pip_arguments], cwd=code, stderr=subprocess.PIPE, errors="replace"
    )
    sys.stderr.write(ended.stderr)
    if ended.returncode:
        raise ValueError(f"pip install {' '.join(pip_arguments)} failed: {ended.stderr[-800:]}")
