"""Describes all that differs between the kinds of device: a CPU, a CUDA or ROCm GPU, and Apple's GPU (MPS).

Other modules ask `target.traits` and never compare a device's name. This half of the description needs no torch. The
other half, which copies tensors and reads allocators, is `streaming.devices`.
"""

from dataclasses import dataclass

from trickletune.engine.hardware.buckets import EXACT_LENGTHS, Buckets
from trickletune.engine.hardware.rates import TYPICAL, Rates
from trickletune.engine.units import MIB


@dataclass(frozen=True, kw_only=True)
class DeviceTraits:
    """The properties and tuning constants of one kind of device."""

    name: str
    """torch's name for the kind. ROCm builds of torch also call their GPUs cuda."""
    is_gpu: bool
    """Kernels run while Python queues the next ones. If not, the device is the CPU, and its tensors are in the heap."""
    has_own_memory: bool = False
    """The budget bounds memory apart from RAM, so the optimizer and the block inputs can be offloaded to the host."""
    allocator_enforces_budget: bool = False
    """Going over the budget raises an error. If not, only the memory model keeps a run within it."""
    libraries_share_budget: bool = False
    """The allocator's limit must leave room for the libraries, because both come out of the same RAM."""
    uses_nccl: bool = False
    """Ranks exchange gradients through NCCL, where torch has it."""
    copies_through_ram: bool = False
    """A tensor that is being loaded or saved exists twice within the budget: in RAM and on the device."""
    has_4bit_kernel: bool = True
    """bitsandbytes has a kernel to dequantise. Without one, it goes by way of int32 and fp32 temporaries."""
    has_8bit_optimizer: bool = True
    """bitsandbytes' 8-bit AdamW runs on the device. If it does not, it has to run on the host."""
    has_integer_products: bool = True
    """torch can multiply matrices of 8-bit integers there."""
    has_strided_products: bool = True
    """A matrix product can write into some columns of a wider tensor. On MPS that fails under macOS 14 and 15."""
    buckets: Buckets = EXACT_LENGTHS
    """The lengths that tensors are padded to."""

    budget_share: float
    """The share of the free memory that is the budget, unless the user sets one."""
    spending_share: float
    """The share of the budget up to which spare memory is spent on speed."""
    reserve_bytes: int
    """With less than this free, the system is short of memory, and the autotuner gives some back."""
    margin_share: float
    """The allocator's overhead as a share of the tensors' bytes: a GPU's caching and splitting, or a CPU's pages."""
    rounding_bytes: int
    """The bytes of the temporary tensors that stochastic rounding needs."""

    micro_tokens: int
    """The number of tokens in a micro-batch beyond which matrix products get no faster."""
    tile_weights: int
    """The number of weights in a dequantised tile beyond which matrix products get no faster."""
    worthwhile_pass_tokens: int
    """With shorter passes than this, reading the weights again costs more than offloading the block inputs."""
    traffic_per_saved_byte: int
    """The bytes that a forward pass moves for each byte that it saves. A CPU's figure is fitted to real runs."""

    @property
    def is_cpu(self) -> bool:
        return not self.is_gpu

    @property
    def typical_rates(self) -> Rates:
        """The rates that layouts are compared at, so that a plan does not depend on what a speed test found."""
        return TYPICAL[self.name]


CPU = DeviceTraits(
    name="cpu",
    is_gpu=False,
    budget_share=0.75,
    spending_share=0.97,
    reserve_bytes=400 * MIB,
    margin_share=0.03,
    rounding_bytes=4 * MIB,
    micro_tokens=1024,
    tile_weights=2**22,
    worthwhile_pass_tokens=512,
    traffic_per_saved_byte=8,
)
CUDA = DeviceTraits(
    name="cuda",
    is_gpu=True,
    has_own_memory=True,
    allocator_enforces_budget=True,
    uses_nccl=True,
    budget_share=0.88,
    spending_share=0.80 / 0.88,  # which is 80% of the free memory
    reserve_bytes=128 * MIB,
    margin_share=0.15,
    rounding_bytes=32 * MIB,
    micro_tokens=4096,
    tile_weights=2**25,
    worthwhile_pass_tokens=8192,
    traffic_per_saved_byte=3,
)
MPS = DeviceTraits(
    name="mps",
    is_gpu=True,
    libraries_share_budget=True,
    copies_through_ram=True,
    has_4bit_kernel=False,
    has_8bit_optimizer=False,
    has_integer_products=False,
    has_strided_products=False,
    buckets=Buckets(enabled=True),
    budget_share=0.75,
    spending_share=0.80 / 0.88,
    reserve_bytes=400 * MIB,
    margin_share=0.15,
    rounding_bytes=32 * MIB,
    micro_tokens=2048,
    tile_weights=2**24,
    worthwhile_pass_tokens=4096,
    traffic_per_saved_byte=3,
)
DEVICES = {traits.name: traits for traits in (CPU, CUDA, MPS)}


def traits_of(device: str) -> DeviceTraits:
    """Return the traits of a device as torch names it: cpu, cuda:N or mps."""
    return DEVICES[device.partition(":")[0]]
