"""What a real GPU refuses, and the simulated one therefore does too.

Which operators a device has is read from the table of kernels that torch itself is built from.
"""

import functools
import threading
from pathlib import Path

import torch
import torchgen
import yaml

from tests.support.simulated.state import gpu

MATMULS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}
_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
# On MPS these move, set or add values through fixed Metal kernels. All else is taken to compile a graph for each shape.
_WITHOUT_GRAPH = {
    *_TAKE_HOST_INDICES,
    *("add", "add_", "cat", "copy_", "_to_copy", "clone", "slice_backward", "select_backward", "_local_scalar_dense"),
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("zero_", "fill_", "zeros", "zeros_like", "new_zeros", "ones_like", "full_like"),
}


@functools.cache
def _kernel_table():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)}


@functools.cache
def _has_kernel(name, backend):
    entry = _kernel_table().get(name)
    if entry is None or not {"dispatch", "structured_delegate"} & entry.keys():
        return True  # a variant that is generated from another, or an operator that is composed of others
    keys = {key.strip() for group in entry.get("dispatch", {}) for key in group.split(",")}
    if backend in keys or any(key.startswith("Composite") for key in keys):
        return True
    if backend == "CUDA" and "ufunc_inner_loop" in entry:
        return True
    return "structured_delegate" in entry and _has_kernel(entry["structured_delegate"], backend)


def check_operator(operator, name):
    """Raise if the device has no kernel for the operator, or cannot be reached from this thread."""
    backend = "MPS" if gpu.profile.build == "mps" else "CUDA"
    if operator.namespace == "aten":
        has_kernel = _has_kernel(operator.name().removeprefix("aten::"), backend)
    else:  # bitsandbytes has a plain torch version of each of its operators but the 8-bit optimizers
        has_kernel = operator.namespace == "bitsandbytes" and not (backend == "MPS" and "8bit_blockwise" in name)
    if not has_kernel:
        raise NotImplementedError(f"The operator {operator.name()} is not implemented for the {backend} device.")
    if gpu.profile.fault == "no kernels" and name in MATMULS:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    if backend == "MPS" and threading.current_thread().name.startswith("trickletune"):
        raise AssertionError("MPS has one queue, which a second thread must not use.")


def check_host_tensors(name, on_host, written):
    """Raise for a CPU tensor among the arguments, but for those that torch allows: scalars, indices, and a copy's."""
    for tensor in on_host if name != "copy_" else ():
        is_scalar = tensor.ndim == 0 and name not in ("cat", "stack")
        is_index = name in _TAKE_HOST_INDICES and tensor.dtype in (torch.int64, torch.int32, torch.bool)
        if not (is_scalar or is_index) or any(tensor is target for target in written):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got {gpu.profile.device} and cpu."
            )


def check_format(dtype):
    if gpu.profile.build == "mps" and dtype in (torch.float64, torch.complex128):
        raise TypeError(f"Cannot convert a MPS Tensor to {dtype}, as the MPS framework doesn't support it.")


def check_matmul(name, inputs, written):
    """Raise for a product in a format that the GPU has no units for or, on MPS, into a strided result."""
    dtype = str(inputs[-1].dtype).removeprefix("torch.")
    if dtype != "float32" and dtype not in gpu.profile.speeds:
        raise RuntimeError(f"The {gpu.profile.name} has no units for {name} in {dtype}.")
    if gpu.profile.build == "mps" and not all(tensor.is_contiguous() for tensor in written):
        raise RuntimeError(f"{name} into a strided tensor fails on macOS 14 and 15.")


def check_integer_matmul(left, right):
    """Raise for the sizes that torch refuses on CUDA, and for the layouts that not every GPU's cuBLAS takes."""
    if len(left) <= 16 or any(size % 8 for size in right.shape):
        raise RuntimeError("_int_mm needs more than 16 rows, and other sizes that are multiples of 8.")
    if not (left.is_contiguous() and right.T.is_contiguous()):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling cublasLtMatmul")


def note_graph(name, tensors):
    if gpu.profile.build == "mps" and name not in _WITHOUT_GRAPH:
        gpu.graphs.add((name, *((tuple(tensor.shape), tensor.dtype) for tensor in tensors)))
