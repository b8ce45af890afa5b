"""Describes this computer without importing torch."""

import contextlib
import importlib.util
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found,unused-ignore]
from trickletune.engine.files import disk_usage
from trickletune.engine.hardware.gpus import Nvidia, read_nvidia
from trickletune.engine.places import homes
from trickletune.engine.units import GIB

_VECTOR_INSTRUCTIONS = {"AVX512F": "AVX-512", "AVX2": "AVX2", "AVX": "AVX", "SVE": "SVE", "ASIMD": "NEON"}
_MAX_PROGRAMS_NAMED = 4
_CPUINFO = Path("/proc/cpuinfo")
_CGROUP_FILES = (  # for cgroup versions 2 and 1: the limit's file, the statistics' file, and the key for memory in use
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


@dataclass(frozen=True)
class Battery:
    """A laptop's charge, and whether it is on mains power."""

    percent: float
    plugged_in: bool


@dataclass(frozen=True)
class Computer:
    """This computer's parts. `trickletune hardware --json` prints these fields."""

    system: str
    cpu: str
    cores: int
    vector_instructions: str | None
    """The widest set of vector instructions that the processor has."""
    ram_gib: float
    free_ram_gib: float
    disk_gib: float
    free_disk_gib: float
    battery: Battery | None
    nvidia: Nvidia
    torch_build: str | None
    """What torch was built for: cpu, cuda, rocm or mps. It is None when torch is not installed."""

    def facts(self) -> list[tuple[str, str]]:
        """Return the labelled lines that describe the computer to people."""
        cpu = filter(None, [self.cpu, f"{self.cores} cores", self.vector_instructions])
        lines = [
            ("System", self.system),
            ("Processor", ", ".join(cpu)),
            ("RAM", f"{self.ram_gib:.1f} GiB ({self.free_ram_gib:.1f} free)"),
        ]
        for gpu in self.nvidia.cards:
            memory = f", {gpu.memory_gib:.1f} GiB ({gpu.free_gib:.1f} free)" if gpu.memory_gib else ""
            lines.append(("NVIDIA card", f"{gpu.name}{memory}, driver {self.nvidia.driver or 'unknown'}"))
            if gpu.users:
                lines.append(("Also using it", ", ".join(gpu.users[:_MAX_PROGRAMS_NAMED])))
        if not self.nvidia.cards:
            lines.append(("NVIDIA card", "none found"))
        lines.append(("Disk", f"{self.free_disk_gib:.0f} GiB free"))
        if self.battery:
            lines.append(
                ("Battery", f"{self.battery.percent:.0f}%, {'' if self.battery.plugged_in else 'not '}plugged in")
            )
        return [*lines, ("PyTorch", f"built for {self.torch_build.upper()}" if self.torch_build else "not installed")]


def describe_computer() -> Computer:
    """Read the computer's parts and its free memory as they are now."""
    total, free = ram()
    drive = disk_usage(homes()[0])
    return Computer(
        system=f"{platform.system()} {platform.machine()}",
        cpu=cpu_name(),
        cores=psutil.cpu_count(logical=False) or psutil.cpu_count() or 1,
        vector_instructions=next(
            (name for key, name in _VECTOR_INSTRUCTIONS.items() if __cpu_features__.get(key)), None
        ),
        ram_gib=total / GIB,
        free_ram_gib=free / GIB,
        disk_gib=drive[0] / GIB,
        free_disk_gib=drive[1] / GIB,
        battery=_battery(),
        nvidia=read_nvidia(),
        torch_build=torch_build(),
    )


def _battery() -> Battery | None:
    with contextlib.suppress(AttributeError, OSError, RuntimeError):  # some systems have no such call
        if battery := psutil.sensors_battery():
            return Battery(battery.percent, battery.power_plugged is not False)
    return None


def ram(cgroup: Path = Path("/sys/fs/cgroup")) -> tuple[int, int]:
    """Return the total and the available bytes of RAM, within a container's limit when there is one."""
    memory = psutil.virtual_memory()
    for limit_file, stat_file, key in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no such cgroup, or the limit "max"
            limit = int((cgroup / limit_file).read_text())
            used = int(dict(line.split() for line in (cgroup / stat_file).read_text().splitlines())[key])
            return min(memory.total, limit), min(memory.available, limit - used)
    return memory.total, memory.available


@cache
def cpu_name() -> str:
    """Return the processor's model name, under which its measurements are recorded."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if name := _cpu_brand().strip():
            return name
    return platform.processor() or platform.machine()  # only the family, such as "arm"


def _cpu_brand() -> str:
    """Ask the system for the name that the processor is sold under."""
    if sys.platform == "win32":
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    found = re.search(r"model name\s*:\s*(.+)", _CPUINFO.read_text())
    return found[1] if found else ""


def cpu_has_avx2() -> bool:
    return bool(__cpu_features__.get("AVX2"))


def cpu_has_bf16() -> bool:
    """Return whether the processor has x86's bf16 instructions: AVX-512 BF16, or AMX.

    numpy asks the processor itself, on every system. Its older versions know only a feature that implies them on
    Intel's, and none knows AMX, so on Linux the kernel's list is read too.
    """
    if any(map(__cpu_features__.get, ("AVX512BF16", "AVX512FP16"))):
        return True
    with contextlib.suppress(OSError):
        return bool(re.search(r"\b(avx512_bf16|amx_bf16)\b", _CPUINFO.read_text()))
    return False


def torch_build() -> str | None:
    """Return which devices the installed torch was built for, read from its version file without importing it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    version = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    for variable, build in (("hip", "rocm"), ("cuda", "cuda")):
        if re.search(rf"^{variable}\b[^=]*= ['\"]\d", version, re.MULTILINE):
            return build
    return "mps" if sys.platform == "darwin" and platform.machine() == "arm64" else "cpu"
