"""The project built other ways: under sanitizers, with no compiler, and with native code off."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support.processes import find_program, need_proc

ROOT = Path(__file__).parents[2]
REPORT = """
from kvroute_common import hashing
from kvroute_router import index
blocks = index.new_index()
hashes = hashing.chain(hashing.pack_tokens(list(range(64))), 16, 0)
blocks.store(blocks.open(), hashes)
print(index.IMPLEMENTATION, hashing.IMPLEMENTATION, blocks.match(hashes)[0], index.__file__)
"""


def run(*arguments, cwd=None, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, **environment):
    """Installs a clean copy of the sources with pip, and returns the folder to import from."""
    source, target = folder / "source", folder / "installed"
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    built = shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")
    for name in ["native", *settings["tool"]["setuptools"]["packages"]["find"]["where"]]:
        shutil.copytree(ROOT / name, source / name, ignore=built)
    for name in ["pyproject.toml", "setup.py", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, source)
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run("-m", "pip", "install", *options, "--target", target, source, **environment)
    return target


def only(installed):
    """Skips `site`, through which an editable install would supply the extensions."""
    libraries = [entry for entry in sys.path if entry.endswith("-packages")]
    return {"PYTHONPATH": os.pathsep.join([str(installed), *libraries])}


def test_an_install_with_no_compiler_works_and_says_so(tmp_path):
    installed = install(tmp_path, CC=str(tmp_path / "no-such-compiler"))
    assert not list(installed.rglob("*.so"))
    *report, path = run("-S", "-c", REPORT, **only(installed)).split()
    assert report == ["python", "python", "4"]
    assert Path(path).is_relative_to(installed)


@pytest.mark.parametrize(("setting", "expected"), [("", "native"), ("0", "python")])
def test_the_native_code_runs_unless_it_is_turned_off(setting, expected):
    assert run("-c", REPORT, KVROUTE_NATIVE=setting).split()[:3] == [expected, expected, "4"]


def test_hashing_falls_back_alone_if_xxhash_exports_no_functions():
    hide = "import xxhash; xxhash._xxhash.__file__ = '/no/such/library.so'"
    assert run("-c", hide + REPORT).split()[:3] == ["native", "python", "4"]


@pytest.mark.timeout(600)
def test_the_native_code_is_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    find_program("gcc", "sudo apt-get install gcc")
    need_proc()
    sanitizers = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    warnings = "-Wall -Wextra -Wshadow -Wno-unused-parameter -Werror"
    installed = install(tmp_path, CC="gcc", CFLAGS=f"-g {sanitizers} {warnings}")
    extensions = list(installed.rglob("*.so"))
    assert len(extensions) == 2, "the C sources must compile without warnings"
    for extension in extensions:
        assert b"__asan_report" in extension.read_bytes()
        assert b"__ubsan_handle" in extension.read_bytes()
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = {
        **only(installed),
        "LD_PRELOAD": runtime,
        # CPython leaks at exit by design; test_differential.py counts our own allocations.
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
    }
    assert Path(run("-S", "-c", REPORT, **environment).split()[-1]).is_relative_to(installed)
    tests = ["tests/index/test_index.py", "tests/index/test_differential.py"]
    options = ["--capture=sys", "-p", "no:cacheprovider"]
    run("-S", "-m", "pytest", *options, *tests, cwd=ROOT, **environment)
