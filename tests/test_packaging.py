"""From the source to an sdist, to a wheel, to a package that works outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import oracle
import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]

USE = """
import sys, torch, dstl_ops
assert dstl_ops.__file__.startswith(sys.argv[1]), dstl_ops.__file__
source = torch.arange(24.0).view(8, 3).sin().requires_grad_()
loss = dstl_ops.cor_mmd(source, 2 * source.detach())
loss.backward()
print(loss.item(), source.grad.norm().item())
"""


def python(*arguments, cwd, **variables):
    # This environment's cmake and ninja, whether or not it is activated.
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    env = os.environ | {"PATH": path} | variables
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(done.stdout + done.stderr)
    return done


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    built = shutil.ignore_patterns(".*", "build", "dist", "runs", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=built)
    python("-c", "from setuptools import build_meta; build_meta.build_sdist('..')", cwd=source)
    (archive,) = folder.glob("*.tar.gz")
    return archive


def install(sdist, folder, **variables):
    """Pip builds a wheel on the way. Leaving out the optimiser saves most of the time."""
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    variables = {"DSTL_OPS_CUDA": "0", "CMAKE_BUILD_TYPE": "None"} | variables
    python("-m", "pip", "install", *offline, "--target", folder, sdist, cwd=folder, **variables)


def use(folder):
    """Computes a loss with the installed package, and returns the warnings."""
    done = python("-c", USE, folder, cwd=folder)
    source = torch.arange(24.0).view(8, 3).sin().double().requires_grad_()
    loss = oracle.cor_mmd(source, 2 * source.detach())
    loss.backward()
    expected = [loss.item(), source.grad.norm().item()]
    assert list(map(float, done.stdout.split())) == pytest.approx(expected, rel=1e-4)
    return done.stderr


def extensions(folder):
    return [file.name.split(".")[0] for file in folder.rglob("*.so")]


def test_with_a_compiler(sdist, tmp_path):
    install(sdist, tmp_path)
    assert extensions(tmp_path) == ["_cpu"]
    assert "reference" not in use(tmp_path)


def test_without_a_compiler(sdist, tmp_path):
    install(sdist, tmp_path, CXX="no-such-compiler")
    assert extensions(tmp_path) == []
    assert use(tmp_path).count("using its slow reference code") == 1

    def files(folder):
        found = (file for file in folder.rglob("*") if file.suffix in (".py", ".typed", ".html"))
        return {file.relative_to(folder) for file in found}

    assert files(tmp_path / "dstl_ops") == files(ROOT / "dstl_ops")
    assert files(tmp_path / "dstl_models") == files(ROOT / "models")


def test_a_failed_cuda_build_is_an_error_that_names_the_way_out(sdist, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_HOME", raising=False)
    with pytest.raises(ChildProcessError, match="set DSTL_OPS_CUDA=0"):
        install(sdist, tmp_path, DSTL_OPS_CUDA="1", CUDACXX=shutil.which("true"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a driver would ask for them too")
@pytest.mark.parametrize(
    "choice, nvcc, is_fetched",
    [("1", "no-nvcc", True), ("1", "true", False), ("1", "false", True), ("", "no-nvcc", False)],
)
def test_nvidias_wheels_are_asked_for_only_if_needed(sdist, tmp_path, choice, nvcc, is_fetched):
    shutil.unpack_archive(sdist, tmp_path)
    ask = "from setuptools import build_meta; print(build_meta.get_requires_for_build_wheel())"
    variables = {"DSTL_OPS_CUDA": choice, "CUDACXX": nvcc, "CUDA_HOME": str(tmp_path)}
    done = python("-c", ask, cwd=next(tmp_path.iterdir()), **variables)
    assert ("nvidia-cuda-nvcc==13.2.*" in done.stdout) == is_fetched
