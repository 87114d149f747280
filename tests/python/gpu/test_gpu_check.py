"""A rehearsal of `tools/gpu-check` on a host that lacks what the bundle brings, and a GPU."""

import os
import re
import shutil
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import ringfuse as rf
from jobs import INSTALL_SECONDS, ROOT, needs_root, run, succeed

LACKING = "libhwy*", "nlohmann-json*", "libdnnl*", "libopenmpi*", "openmpi-bin", "make"
PRESENT = "pip", "scikit-build-core", "pybind11", "numpy", "torch", "jax"  # As docs/gpu.md asks.
# The files go from an overlay of /usr, which only this command sees.
WITHOUT = """
set -e
ip link set lo up
mount -t tmpfs tmpfs "$LAYER" && mkdir "$LAYER/upper" "$LAYER/work"
mount -t overlay overlay -o "lowerdir=/usr,upperdir=$LAYER/upper,workdir=$LAYER/work" /usr
xargs -d '\\n' rm -f <"$LAYER.list"
exec "$@"
"""


def python_with_only(names, folder):
    """An environment of links to those of this one's packages, and to what they require."""
    venv.create(folder, symlinks=True)
    [packages], wanted, seen = (
        folder.glob("lib/*/site-packages"),
        list(map(Requirement, names)),
        set(),
    )
    while wanted:
        package = metadata.distribution((requirement := wanted.pop()).name)
        extras = {(package.name, extra) for extra in ("", *requirement.extras)} - seen
        seen |= extras
        for each in map(Requirement, package.requires or ()):
            if any(not each.marker or each.marker.evaluate({"extra": e}) for _, e in extras):
                wanted.append(each)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
    return str(folder / "bin/python")


@pytest.mark.full
@pytest.mark.alone  # Its build must end within a step's limit.
@pytest.mark.skipif(not rf.cuda_built(), reason="there is no CUDA toolkit")
def test_a_bare_host_gets_as_far_as_the_first_call_of_cuda(tmp_path):
    needs_root()
    tree, layer = tmp_path / "tree", tmp_path / "layer"
    for name in succeed("git", "ls-files", cwd=ROOT).splitlines():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tree / name)
    version = "{}.{}".format(*sys.version_info)
    succeed("make", "gpu-bundle", f"GPU_PYTHON={version}", cwd=tree, PYTHON=sys.executable)
    assert sum(each.lstat().st_size for each in tree.rglob("*")) < 64 << 20

    packages = run("dpkg-query", "--show", "--showformat=${Package}\n", *LACKING).stdout.split()
    files = run("dpkg-query", "--listfiles", *packages).stdout.splitlines()
    files = [each for each in files if each.startswith("/usr/") and not os.path.isdir(each)]
    assert {"highway.h", "json.hpp", "make"} <= {Path(each).name for each in files}
    layer.mkdir()
    layer.with_suffix(".list").write_text("\n".join(files))
    bare = "unshare", "--net", "--mount", "sh", "-c", WITHOUT, "sh"
    python = python_with_only(PRESENT, tmp_path / "python")
    assert run(python, "-c", "import optax").returncode == 1

    def check(steps, **variables):
        command = tree / "tools/gpu-check", "--logs", tmp_path / "logs", *steps
        variables |= {"LAYER": str(layer), "PYTHON": python, "CUDA_VISIBLE_DEVICES": ""}
        finished = run(*bare, *command, timeout=INSTALL_SECONDS, **variables)
        logs = {step: (tmp_path / f"logs/{step}.log").read_text() for step in steps}
        return finished.returncode, logs

    status, logs = check(["bench", "train"])
    assert status == 1
    for step, log in logs.items():
        assert "cudaGetDeviceCount failed" in log, log
        assert f"== {step} failed" in log

    # The other steps would stop there too, before they had imported their tests.
    only_importing = {"RINGFUSE_TEST_DEVICE": "cpu", "PYTEST_ADDOPTS": "--collect-only"}
    status, logs = check(["test", "torch", "jax"], **only_importing)
    assert status == 0, logs
    for log in logs.values():
        assert re.search(r"[1-9]\d* tests collected", log), log
