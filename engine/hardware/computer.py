"""What this computer has, read without importing torch."""

import contextlib
import importlib.util
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

from engine.files import GIB, free_space, home


@dataclass(frozen=True)
class Card:
    """An NVIDIA card, as its driver reports it."""

    name: str
    memory_gib: float | None
    free_gib: float | None


@dataclass(frozen=True)
class Computer:
    system: str
    cpu: str
    cores: int
    ram_gib: float
    free_ram_gib: float
    free_disk_gib: float
    cards: list[Card]
    torch_build: str | None
    """cpu, cuda, rocm or mps; None when torch is not installed."""

    def facts(self) -> list[tuple[str, str]]:
        """Labelled lines for people to read."""
        cards = [
            card.name + (f", {card.memory_gib:.1f} GiB ({card.free_gib:.1f} free)" if card.memory_gib else "")
            for card in self.cards
        ]
        return [
            ("System", self.system),
            ("Processor", f"{self.cpu}, {self.cores} cores"),
            ("RAM", f"{self.ram_gib:.1f} GiB ({self.free_ram_gib:.1f} free)"),
            *(("NVIDIA card", card) for card in cards or ["none found"]),
            ("Disk", f"{self.free_disk_gib:.0f} GiB free"),
            ("PyTorch", f"built for {self.torch_build.upper()}" if self.torch_build else "not installed"),
        ]


def describe_computer() -> Computer:
    total, free = ram()
    return Computer(
        system=f"{platform.system()} {platform.machine()}",
        cpu=cpu_name(),
        cores=psutil.cpu_count(logical=False) or psutil.cpu_count() or 1,
        ram_gib=total / GIB,
        free_ram_gib=free / GIB,
        free_disk_gib=free_space(home()) / GIB,
        cards=nvidia_cards(),
        torch_build=torch_build(),
    )


def ram(cgroup: Path = Path("/sys/fs/cgroup")) -> tuple[int, int]:
    """Total and available bytes, within a container's limit when there is one."""
    memory = psutil.virtual_memory()
    try:
        limit = int((cgroup / "memory.max").read_text())
        used = int(dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())["anon"])
    except (OSError, ValueError, KeyError):  # no cgroup, or the limit "max"
        return memory.total, memory.available
    return min(memory.total, limit), min(memory.available, limit - used)


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def nvidia_cards() -> list[Card]:
    """No driver is no error: most computers have none."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    cards = []
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                cards.append(_card(pynvml.nvmlDeviceGetHandleByIndex(index)))
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()
    return cards


def _card(handle: object) -> Card:
    name = pynvml.nvmlDeviceGetName(handle)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError:  # cards that share the computer's RAM
        return Card(name, None, None)
    return Card(name, memory.total / GIB, memory.free / GIB)


def torch_build() -> str | None:
    """Which devices the installed torch was built for, from its version file."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    version = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    for variable, build in (("hip", "rocm"), ("cuda", "cuda")):
        if re.search(rf"^{variable}\b[^=]*= ['\"]\d", version, re.MULTILINE):
            return build
    return "mps" if sys.platform == "darwin" and platform.machine() == "arm64" else "cpu"
