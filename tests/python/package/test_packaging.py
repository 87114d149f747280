"""Ringfuse as others install it and build against it."""

import json
import sys
from pathlib import Path

import pytest

import ringfuse
from jobs import RINGFUSE, ROOT, run, succeed

BUILD_SECONDS = 1800


def test_a_cpp_program_finds_the_package_and_runs(tmp_path):
    package = succeed(RINGFUSE, "cmake-dir").strip()
    succeed(
        "cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, "-GNinja", f"-Dringfuse_DIR={package}"
    )
    succeed("cmake", "--build", tmp_path)
    assert succeed(tmp_path / "average", ranks=4) == "the average is 1.5\n"


def test_a_build_with_no_compiler_says_what_to_install(tmp_path):
    ended = run("cmake", "-S", ROOT, "-B", tmp_path, "-GNinja", CXX="/no/compiler")
    assert "`apt install g++`" in " ".join(ended.stderr.split())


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
    on_gpus = ["_gpu_bench"] * ringfuse.cuda_built()
    assert sorted(extensions) == ["_bench", "_cnn", "_core", *on_gpus, "_xla"]
    for name in ["py.typed", *(f"{extension}.pyi" for extension in extensions)]:
        assert (package / name).is_file()


@pytest.mark.full
def test_a_new_environment_that_builds_from_git_trains(tmp_path):
    succeed(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/ringfuse"
    succeed(pip, "install", f"git+file://{ROOT}", timeout=BUILD_SECONDS)
    output = succeed(command, "cnn", "--synthetic", "--epochs=1", "--json", ranks=2, cwd=tmp_path)
    assert json.loads(output.splitlines()[-1])["accuracy"] > 0.95
