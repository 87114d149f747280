"""A rehearsal of `tools/gpu-check` on a host that lacks what the bundle brings, and a GPU."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import ringfuse as rf
from jobs import INSTALL_SECONDS, ROOT, needs_root, run, succeed

LACKING = "libhwy*", "nlohmann-json*", "libdnnl*", "libopenmpi*", "openmpi-bin", "make"
# The files go from an overlay of /usr, which only this command sees.
WITHOUT = """
set -e
ip link set lo up
mount -t tmpfs tmpfs "$LAYER" && mkdir "$LAYER/upper" "$LAYER/work"
mount -t overlay overlay -o "lowerdir=/usr,upperdir=$LAYER/upper,workdir=$LAYER/work" /usr
xargs -d '\\n' rm -f <"$LAYER.list"
exec "$@"
"""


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
    check = tree / "tools/gpu-check", "--logs", tmp_path / "logs", "bench"
    options = {"LAYER": str(layer), "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    finished = run(*bare, *check, timeout=INSTALL_SECONDS, **options)

    log = (tmp_path / "logs/bench.log").read_text()
    assert finished.returncode == 1, finished.stdout + finished.stderr
    assert "cudaGetDeviceCount failed" in log, log
    assert "== bench failed" in log
