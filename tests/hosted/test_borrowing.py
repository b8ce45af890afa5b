"""Which of a platform's packages the notebook's environment borrows."""

import sys

import pytest

from scripts.notebook_workspace import _link_packages, _their_torch, _with_requirements


def install(site, name, file, *requirements, lists_its_files=True):
    (info := site / f"{name.replace('-', '_')}-9.0.dist-info").mkdir(parents=True)
    lines = [f"Name: {name}", "Version: 9.0", *(f"Requires-Dist: {requirement}" for requirement in requirements)]
    (info / "METADATA").write_text("\n".join(lines) + "\n")
    (site / file).parent.mkdir(parents=True)
    (site / file).touch()
    if lists_its_files:
        (info / "RECORD").write_text(f"{file},,\n{info.name}/METADATA,,\n../../bin/{name},,\n")


@pytest.mark.skipif(sys.platform != "linux", reason="Colab and Kaggle run Linux")
def test_a_cuda_torch_brings_nvidias_libraries_and_nothing_else(tmp_path, monkeypatch):
    site = tmp_path / "site"
    needs = ('cuda-toolkit[cublas]==9.0; platform_system == "Linux"', "absent", "debians", 'optree; extra == "optree"')
    install(site, "torch", "torch/__init__.py", "nvidia_cudnn", *needs)
    install(site, "cuda-toolkit", "toolkit/empty", "nvidia-cublas; extra == 'cublas'", "nvidia-nvcc; extra == 'nvcc'")
    for name in ("cublas", "cudnn", "nvcc"):
        install(site, f"nvidia-{name}", f"nvidia/{name}/lib.so")
    for name in ("optree", "torchao"):
        install(site, name, f"{name}/__init__.py")
    install(site, "debians", "debians/__init__.py", lists_its_files=False)
    monkeypatch.syspath_prepend(site)

    borrowed = _with_requirements(_their_torch())
    assert borrowed.keys() == {"torch", "cuda-toolkit", "nvidia-cublas", "nvidia-cudnn"}
    _link_packages(borrowed, tmp_path / "borrowed")
    modules = {path.name for path in (tmp_path / "borrowed").iterdir() if path.suffix != ".dist-info"}
    assert modules == {"torch", "toolkit", "nvidia"}
    assert (tmp_path / "borrowed" / "nvidia" / "cublas" / "lib.so").exists()
