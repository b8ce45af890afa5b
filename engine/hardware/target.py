"""Finds the device that a run will use, and describes it for the planner."""

from dataclasses import dataclass, replace

from trickletune.engine.errors import UserError
from trickletune.engine.hardware.computer import cpu_has_bf16, cpu_name, ram, torch_build
from trickletune.engine.hardware.devices import DeviceTraits, traits_of
from trickletune.engine.hardware.loans import lent_ram_bytes
from trickletune.engine.hardware.probing import GpuSurvey, fastest_dtype, forget_timings, survey_gpus
from trickletune.engine.hardware.ranks import ALONE, Rank
from trickletune.engine.hardware.rates import Rates
from trickletune.engine.hardware.records import known_library_bytes, known_rates, record_rates
from trickletune.engine.hardware.tasks import measure_rates
from trickletune.engine.places import home
from trickletune.engine.tasks import run_task
from trickletune.engine.units import GIB, MIB

# The resident size of a worker with torch, transformers, PEFT and bitsandbytes loaded and warmed up. The figure for
# GPU builds is a guess. A worker measures itself, and plans again if it is larger; later estimates use that size.
LIBRARY_BYTES = 340 * MIB
_UNMEASURED_LIBRARY_BYTES = 370 * MIB  # it varies by about 25 MiB with the computer and the model's family
GPU_BUILD_LIBRARY_BYTES = 900 * MIB


@dataclass(frozen=True)
class Target:
    """One device of a real or described computer, with its free memory and its speed."""

    device: str
    """The device as torch names it: cpu, cuda:N or mps."""
    name: str
    """The device's model name, under which its measurements are recorded."""
    free_bytes: int
    """The free memory that a budget comes out of: the GPU's own on CUDA, and RAM elsewhere.

    What a loaded chat holds counts as free, because it gives way to whatever takes the device.
    """
    host_free_bytes: int
    """The free RAM, which also serves as the page cache for streamed weights."""
    fast_dtype: str
    """The fastest number format that the device really supports."""
    library_bytes: int
    """The resident size of a worker before it loads a model."""
    fused_attention: bool = True
    """Whether torch has an attention kernel here whose backward pass needs no length-by-length matrix."""
    rates: Rates | None = None
    """Its speed, or None before the speed test."""
    processes: int = 1
    """How many processes share the run's work."""
    processes_per_device: int = 1
    """How many of them share this device. The free memory is one process's part."""
    gpu_fault: str | None = None
    """Why this is the CPU although the computer may have a GPU: what went wrong when torch tried it."""

    @property
    def traits(self) -> DeviceTraits:
        """All that is true of every device of this kind."""
        return traits_of(self.device)

    def budget(self, memory_gib: float | None) -> int:
        """Return the bytes that a run may use: the user's limit, as far as that is free, or a share of what is free."""
        if memory_gib is None:
            return int(self.free_bytes * self.traits.budget_share)
        return min(int(memory_gib * GIB), self.free_bytes)

    def supports(self, dtype: str) -> bool:
        """Return whether the device has arithmetic units for a number format, however fast they are."""
        if dtype == "fp32":
            return True
        if self.traits.is_cpu:
            return dtype == "bf16" and cpu_has_bf16()
        return self.fast_dtype in (dtype, "bf16")  # every GPU with bf16 has fp16 too


def find_target(device: str = "auto", rank: Rank = ALONE) -> Target:
    """Resolve the `device` setting. Anything that needs torch is asked of a short-lived worker."""
    target = _find(device, rank)
    measured = known_library_bytes(target.name)
    libraries = max(LIBRARY_BYTES, measured) if measured else target.library_bytes
    return replace(target, rates=known_rates(target.name), library_bytes=libraries, processes=rank.size)


def speed_tested(target: Target) -> Target:
    """Run the speed test, which takes a few seconds, record it, and return the target with its new rates."""
    home().mkdir(parents=True, exist_ok=True)
    try:
        if target.rates:  # a repeated test also times the number formats again
            forget_timings(target.name)
            target = replace(target, fast_dtype=find_target(target.device).fast_dtype)
        record_rates(target.name, run_task(measure_rates, target.device, target.fast_dtype, home()))
    except RuntimeError as fault:
        raise UserError(
            f"The speed test failed ({str(fault).strip().splitlines()[-1]}), so estimates give no time. Close other "
            "programs, and test again."
        ) from fault
    return replace(target, rates=known_rates(target.name))


def speed_facts(target: Target) -> list[tuple[str, str]]:
    """Return the labelled lines that describe a device's speed to people."""
    facts = []
    if target.traits.is_gpu:
        facts.append(("Trains on", f"{target.name}, {target.free_bytes / GIB:.1f} GiB free"))
    if not (rates := target.rates):
        return facts
    arithmetic = ", ".join(
        f"{rate / 1e9:,.{1 if rate < 1e10 else 0}f} in {dtype}" for dtype, rate in rates.flop.items()
    )
    facts += [("GFLOP a second", arithmetic), ("Disk reads", f"{rates.disk_bytes / 1e6:,.0f} MB a second")]
    if rates.int8_gain:
        facts.append(("Products in int8", f"{rates.int8_gain:.1f} times as fast as in {target.fast_dtype}"))
    if target.traits.is_gpu:
        facts.append(("To the GPU", f"{rates.load_bytes / 1e6:,.0f} MB a second"))
    return facts


def count_gpus() -> int:
    """Return the number of GPUs that torch can use."""
    return len(_survey("auto").gpus)


def _survey(device: str) -> GpuSurvey:
    """Return the usable GPUs that the `device` setting allows."""
    survey = survey_gpus() if device != "cpu" and (torch_build() or "cpu") != "cpu" else GpuSurvey()
    allowed = [gpu for gpu in survey.gpus if device in ("auto", gpu["device"], gpu["device"].partition(":")[0])]
    return replace(survey, gpus=allowed)


def _find(device: str, rank: Rank) -> Target:
    """Describe the device that the setting selects: the rank's own GPU, or else the freest GPU, or else the CPU."""
    build = torch_build() or "cpu"
    free = (ram()[1] + lent_ram_bytes()) // rank.local_size
    libraries = _UNMEASURED_LIBRARY_BYTES if build in ("cpu", "mps") else GPU_BUILD_LIBRARY_BYTES
    survey = _survey(device)
    if gpus := survey.gpus:
        if len(gpus) < rank.local_size:
            raise UserError(
                f"{rank.local_size} processes need a GPU each, and the device {device} has {len(gpus)}. "
                f"Set processes to {len(gpus)}."
            )
        gpu = gpus[rank.local_number] if rank.local_size > 1 else max(gpus, key=lambda gpu: gpu["free_bytes"])
        return Target(**gpu, host_free_bytes=free, library_bytes=libraries)
    if device not in ("auto", "cpu"):
        raise UserError(
            f"The device {device} is not available to the installed PyTorch ({survey.fault or f'a {build} build'}). "
            "Choose the device auto or cpu, or check the graphics driver."
        )
    dtype = fastest_dtype(cpu_name(), "cpu", "bf16" if cpu_has_bf16() and torch_build() else "fp32")
    return Target(
        "cpu", cpu_name(), free, free, dtype, libraries, processes_per_device=rank.local_size, gpu_fault=survey.fault
    )
