"""The one wheel: on a bare system, under each MPI, and on the oldest and the newest Python."""

import json
import shutil
import sys
import zipfile

import pytest

from clusters import OTHER_MPIS, variables_for_mpi, wheel_for
from jobs import ELSEWHERE, INSTALL_SECONDS, ROOT, TESTS, needs_root, python_with, succeed

pytestmark = pytest.mark.full
WORK = ROOT / "build/wheel"
NOBODY = 65534


def passes(python, *names, **variables):
    tests = (TESTS / name for name in names)
    command = python, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *ELSEWHERE, *tests
    assert " passed" in succeed(*command, cwd=ROOT, timeout=INSTALL_SECONDS, **variables)


def test_it_is_small_and_whole_and_looks_in_no_folder_of_the_build(wheel, tmp_path):
    assert wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    assert wheel.stat().st_size < 40e6
    zipfile.ZipFile(wheel).extractall(tmp_path)
    patchelf = WORK / "toolchain/bin/patchelf"
    paths = {
        library.name: succeed(patchelf, "--print-rpath", library).strip()
        for library in tmp_path.rglob("*.so*")
    }
    assert "$ORIGIN/../../nvidia/nccl/lib" in paths["libringfuse_cuda.so"].split(":")
    assert {folder[:7] for each in paths.values() for folder in each.split(":")} <= {"", "$ORIGIN"}


def test_a_user_trains_with_it_where_there_is_only_python_and_glibc_2_28(wheel, tmp_path):
    needs_root()
    python = WORK / "python{}.{}".format(*sys.version_info)
    sysroot = WORK / "toolchain/x86_64-conda-linux-gnu/sysroot"
    root, hide = tmp_path / "root", shutil.ignore_patterns("*.a", "gconv")
    shutil.copytree(sysroot / "lib64", root / "lib64", symlinks=True, ignore=hide)
    shutil.copytree(python, root / "python", symlinks=True)
    for name in "libstdc++.so.6", "libgcc_s.so.1", "libz.so.1":  # As manylinux promises NumPy.
        shutil.copy(WORK / "toolchain/lib" / name, root / "lib64")
    for name in "proc", "dev", "tmp":
        (root / name).mkdir()
    (root / "tmp").chmod(0o1777)
    download = python / "bin/python", "-m", "pip", "download", "--dest", root / "wheels", wheel
    platforms = (f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "2014"))
    succeed(*download, "--only-binary=:all:", *platforms, timeout=INSTALL_SECONDS)

    def as_nobody(line):
        mounts = (
            f"mount -t proc proc {root}/proc && mount --rbind /dev {root}/dev && ip link set lo up"
        )
        chroot = f"{shutil.which('chroot')} --userspec={NOBODY}:{NOBODY} {root}"
        inside = f"{mounts} && exec env -i HOME=/tmp PATH=/tmp/.local/bin {chroot} {line}"
        return succeed("unshare", "--mount", "--net", "sh", "-c", inside, timeout=600)

    as_nobody("/python/bin/python -m pip install --user --no-index --find-links /wheels ringfuse")
    printed = as_nobody("ringfuse run -np 2 ringfuse cnn --synthetic --epochs=1 --json")
    assert json.loads(printed.splitlines()[-1].partition(":")[2])["accuracy"] > 0.95


@pytest.mark.parametrize("mpi", ["the system's", *OTHER_MPIS])
def test_it_passes_the_collectives_tests_under(wheel, tmp_path, mpi):
    python = python_with(tmp_path, wheel, "ml_dtypes")
    variables = {}
    if mpi in OTHER_MPIS:
        variables = {**variables_for_mpi(mpi), "RINGFUSE_TEST_OTHER_MPI": "1"}
        variables |= {
            "OMPI_MCA_btl_tcp_if_include": "lo",
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        }
    passes(python, "comm/test_collectives.py", "comm/test_scatter.py", **variables)


@pytest.mark.parametrize("version", ["3.9", "3.14"])
def test_the_oldest_and_the_newest_python(wheel, tmp_path, version):
    """`wheel` keeps it with the other tests that build one."""
    python = python_with(
        tmp_path, wheel_for(version), "ml_dtypes", base=WORK / f"python{version}/bin/python"
    )
    succeed(python, "-m", "compileall", "-qf", *tmp_path.glob("venv/lib/*/site-packages/ringfuse"))
    passes(python, "comm/test_collectives.py", "launch/test_launcher.py")
    assert "failed" not in succeed(
        python, "-m", "ringfuse", "doctor", OMPI_MCA_btl_tcp_if_include="lo"
    )
