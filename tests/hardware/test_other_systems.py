"""What is read or set differently on a Mac, against stand-ins for its calls. tests/windows has Windows' side."""

import os
import sys
from io import FileIO
from types import SimpleNamespace

import pytest
import torch
from trickletune.engine.hardware import computer, disk, process
from trickletune.engine.units import GIB, MIB
from trickletune.engine.weights import direct
from trickletune.engine.weights.checkpoint import Span

LOW, HIGH = "PYTORCH_MPS_LOW_WATERMARK_RATIO", "PYTORCH_MPS_HIGH_WATERMARK_RATIO"
A_MAC = SimpleNamespace(platform="darwin")


def test_a_macs_disk_test_reads_the_disk_and_then_the_cache(monkeypatch, tmp_path):
    """macOS caches what is read or written without F_NOCACHE, and serves cached pages even to a reader that has it."""
    mac = SimpleNamespace(seconds=0.0, is_cached=False)

    class MacFile(FileIO):
        bypasses_cache = False

        def readinto(self, buffer):
            count = super().readinto(buffer)
            mac.seconds += count / (9e9 if mac.is_cached else 1e9)
            return count

        def close(self):
            mac.is_cached |= not self.bypasses_cache
            super().close()

    def fcntl(file, command, value):
        file.bypasses_cache = (command, value) == ("F_NOCACHE", 1)

    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=fcntl, F_NOCACHE="F_NOCACHE"))
    monkeypatch.setattr(disk, "sys", A_MAC)
    monkeypatch.setattr(disk, "FileIO", MacFile)
    monkeypatch.setattr(disk, "time", SimpleNamespace(perf_counter=lambda: mac.seconds))
    monkeypatch.setattr(disk, "_TEST_FILE_BYTES", 16 * MIB)
    assert disk.read_rates(tmp_path) == pytest.approx((1e9, 9e9))


def test_a_tensor_larger_than_one_read_may_be_is_read_in_whole_pages(monkeypatch, tmp_path):
    """On Windows and macOS, Python shortens a read to a byte less than 2 GiB. Here that limit is scaled down."""

    class LimitedFile(FileIO):
        def readinto(self, buffer):
            return super().readinto(buffer[: 2 * disk.PAGE - 1])

    content = os.urandom(5 * disk.PAGE)
    (tmp_path / "weights").write_bytes(content)
    span = Span(path=tmp_path / "weights", start=8, dtype="U8", shape=(len(content) - 8,))
    monkeypatch.setattr(direct, "open_uncached", LimitedFile)
    monkeypatch.setattr(direct, "_LARGEST_READ_BYTES", direct._LARGEST_READ_BYTES * disk.PAGE // GIB)
    tensor = direct.read_direct(span, direct.page_buffer(direct.direct_bytes([span])))
    assert torch.equal(tensor, torch.tensor(list(content[8:]), dtype=torch.uint8))


def test_a_macs_processor_has_its_brand_name(monkeypatch):
    answers = {"machdep.cpu.brand_string": "Apple M2 Pro\n"}
    monkeypatch.setattr(computer, "sys", A_MAC)
    monkeypatch.setattr("subprocess.check_output", lambda command, text: answers[command[-1]])
    assert computer.cpu_name.__wrapped__() == "Apple M2 Pro"


@pytest.mark.parametrize(
    ("features", "cpuinfo", "expected"),
    [
        ({"AVX512BF16": True}, None, True),
        ({"AVX512F": True, "AVX512BF16": False}, None, False),
        ({}, "flags : avx2 amx_bf16", True),
        ({}, "flags : avx2 avx512f", False),
    ],
)
def test_bf16_instructions_are_found_with_or_without_linuxs_list(monkeypatch, tmp_path, features, cpuinfo, expected):
    if cpuinfo:
        (tmp_path / "cpuinfo").write_text(cpuinfo)
    monkeypatch.setattr(computer, "__cpu_features__", features)
    monkeypatch.setattr(computer, "_CPUINFO", tmp_path / "cpuinfo")
    assert computer.cpu_has_bf16() is expected


@pytest.mark.parametrize(
    ("budget_gib", "high", "low"),
    [(10, None, 0.5), (10, "0.0", 0.5), (10, "0.3", 0.3), (1.4, None, 0.001), (None, None, 11 / 16)],
)
def test_mps_batches_its_work_until_a_heap_could_pass_the_budget(monkeypatch, budget_gib, high, low):
    os.environ.pop(LOW, None)
    os.environ.update({HIGH: high} if high else {})
    monkeypatch.setattr(process, "sys", SimpleNamespace(platform="darwin", modules=sys.modules))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16 * GIB, available=13 * GIB))
    monkeypatch.setattr(process.heap, "reuse_freed", lambda reuse: None)  # this process's allocator stays as it is
    monkeypatch.setattr(process, "_allow_open_files", lambda: None)
    if budget_gib:
        process.set_mps_watermark(int(budget_gib * GIB))
    process.prepare_for_torch()
    assert float(os.environ[LOW]) == low
