"""Checks the choice of a device and of its number format."""

import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.hardware import computer, probing, target
from trickletune.engine.hardware.probes import gpu_dtype, time_formats


@pytest.mark.parametrize(
    ("capability", "rocm", "dtype"),
    [
        ((6, 1), False, "fp32"),
        ((7, 5), False, "fp16"),
        ((8, 6), False, "bf16"),
        ((10, 3), True, "fp16"),
        ((11, 0), True, "bf16"),
    ],
)
def test_a_gpu_gets_only_a_dtype_that_it_has_units_for(capability, rocm, dtype):
    assert gpu_dtype(capability, rocm) == dtype


@pytest.mark.parametrize(("bf16_s", "dtype"), [(0.3, "bf16"), (0.9, "fp32"), (500, "fp32")])
def test_a_cpu_uses_bf16_only_if_it_clearly_wins(monkeypatch, bf16_s, dtype):
    monkeypatch.setattr(
        "trickletune.engine.hardware.probes._linear_seconds", lambda device, kind: bf16_s if kind.itemsize == 2 else 1
    )
    assert time_formats("cpu", "bf16") == dtype


def test_a_containers_limit_bounds_ram(tmp_path):
    (tmp_path / "memory.max").write_text("3000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 1500\n")
    assert computer.ram(tmp_path) == (3000, 2000)
    (tmp_path / "memory.max").write_text("max\n")
    assert computer.ram(tmp_path)[0] > 2**30
    (tmp_path / "memory").mkdir()
    (tmp_path / "memory" / "memory.limit_in_bytes").write_text("5000\n")
    (tmp_path / "memory" / "memory.stat").write_text("total_cache 7\ntotal_rss 1000\n")
    assert computer.ram(tmp_path) == (5000, 4000)


def test_the_freest_gpu_is_chosen_unless_one_is_named(monkeypatch):
    gpus = [
        {"device": f"cuda:{i}", "name": "GPU", "free_bytes": free, "fast_dtype": "bf16"}
        for i, free in enumerate((4, 9))
    ]
    monkeypatch.setattr(target, "torch_build", lambda: "cuda")
    monkeypatch.setattr(target, "survey_gpus", lambda: probing.GpuSurvey(gpus))
    chosen = [target.find_target(name).device for name in ("auto", "cuda", "cuda:0", "cpu")]
    assert chosen == ["cuda:1", "cuda:1", "cuda:0", "cpu"]
    for missing in ("cuda:2", "mps"):
        with pytest.raises(UserError, match=f"{missing} is not available"):
            target.find_target(missing)


def test_a_cpu_is_probed_once_for_each_version_of_torch(monkeypatch):
    probes = []
    monkeypatch.setattr(target, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(probing, "run_with_progress", lambda *task: probes.append(task) or "bf16")
    assert [target.find_target("cpu").fast_dtype for _ in range(2)] == ["bf16", "bf16"]
    assert len(probes) == 1
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99.0")
    target.find_target("cpu")
    assert len(probes) == 2


@pytest.mark.parametrize(
    ("device", "fast_dtype", "cpu_has_bf16", "supported"),
    [
        ("cpu", "fp32", False, ["fp32"]),
        ("cpu", "fp32", True, ["fp32", "bf16"]),
        ("cuda:0", "fp32", True, ["fp32"]),
        ("cuda:0", "fp16", True, ["fp32", "fp16"]),
        ("mps", "bf16", False, ["fp32", "bf16", "fp16"]),
    ],
)
def test_a_device_supports_the_formats_that_it_has_units_for(monkeypatch, device, fast_dtype, cpu_has_bf16, supported):
    monkeypatch.setattr(target, "cpu_has_bf16", lambda: cpu_has_bf16)
    found = target.Target(device, "name", 1, 1, fast_dtype, 0)
    assert list(filter(found.supports, ["fp32", "bf16", "fp16"])) == supported
