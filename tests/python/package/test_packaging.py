"""Ringfuse as others install it and build against it."""

import json
import sys
from pathlib import Path

import pytest

import ringfuse
from jobs import RINGFUSE, ROOT, succeed

BUILD_SECONDS = 1800


def test_a_cpp_program_finds_the_package_and_runs(tmp_path):
    package = succeed(RINGFUSE, "cmake-dir").strip()
    succeed(
        "cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, "-GNinja", f"-Dringfuse_DIR={package}"
    )
    succeed("cmake", "--build", tmp_path)
    assert succeed(tmp_path / "average", ranks=4) == "the average is 1.5\n"


def test_the_package_loads_its_names_on_first_use():
    program = (
        "import sys, ringfuse.jobs._controller.supervisor, ringfuse._cli.job;"
        "print('numpy' in sys.modules);"
        "print('allreduce' in dir(ringfuse), hasattr(ringfuse, 'nothing'));"
        "from ringfuse import *; print(Sum is ringfuse.Sum)"
    )
    assert succeed(sys.executable, "-c", program).split() == ["False", "True", "False", "True"]


def test_the_package_is_typed():
    package = Path(ringfuse.__file__).parent
    extensions = [path.name.partition(".")[0] for path in package.glob("*.so")]
    assert (
        sorted(extensions) == ["_bench", "_cnn", "_core"] + ["_gpu_bench"] * ringfuse.cuda_built()
    )
    for name in ["py.typed", *(f"{extension}.pyi" for extension in extensions)]:
        assert (package / name).is_file()


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_trains(tmp_path, source):
    succeed(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/ringfuse"
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        succeed(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT, timeout=BUILD_SECONDS)
        [requirement] = tmp_path.glob("ringfuse-*.whl")
    succeed(pip, "install", requirement, timeout=BUILD_SECONDS)
    output = succeed(command, "cnn", "--synthetic", "--epochs=1", "--json", ranks=2, cwd=tmp_path)
    assert json.loads(output.splitlines()[-1])["accuracy"] > 0.95
