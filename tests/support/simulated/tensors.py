"""A tensor on the simulated GPU. A CPU tensor holds its values, and every operation passes the GPU's rules first."""

import functools

import torch

from tests.support.simulated import rules
from tests.support.simulated.state import gpu

BACKEND = "simulated"
_CPU = torch.device("cpu")
# The simulated GPU is slow, so that its time dwarfs the real time in whatever measures it.
_FP32_FLOP_PER_S, _BYTES_PER_S = 2e10, 1e9
_LARGEST_COMPUTED_FLOP = 2**33  # a larger product is only ever timed, so its result is NaN and costs no real time

device_generators = set()
"""The identities of the random generators that were made for the GPU."""


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        rules.check_format(values.dtype)
        gpu.allocate(values.untyped_storage())
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=f"{BACKEND}:0", **layout)
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, *args, **kwargs or {})

    @property
    def data(self):
        return torch._C.TensorBase.data.__get__(self)

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.held = other.held

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        return self.clone()

    def __repr__(self):
        return f"GpuTensor({self.held})"


def run(operator, *args, **kwargs):
    """Check an operation, carry it out on the CPU, and return its result as tensors on the GPU."""
    name, arguments, changed = _describe(operator)
    held_args, held_kwargs = _held(args), {key: _held(value) for key, value in kwargs.items()}
    if operator.is_view:
        return _on_gpu(operator(*held_args, **held_kwargs), ())
    rules.check_operator(operator, name)
    given = dict(zip(arguments, args, strict=False)) | kwargs
    tensors, written = _tensors_in(given.values()), _tensors_in(map(given.get, changed))
    on_gpu = [tensor for tensor in tensors if isinstance(tensor, GpuTensor)]
    rules.check_host_tensors(name, [tensor for tensor in tensors if not isinstance(tensor, GpuTensor)], written)
    if (generator := given.get("generator")) and generator._cdata not in device_generators:
        raise RuntimeError(f"Expected a generator of {gpu.profile.device}, but found one of cpu.")
    to_host = kwargs.get("device") == _CPU
    _launch(name, given, on_gpu, written, waits=to_host or name in ("_local_scalar_dense", "nonzero", "equal"))
    if name in rules.MATMULS:
        rules.check_matmul(name, args, written)
        result = _matmul(name, held_args, held_kwargs)
    elif name == "_int_mm":
        rules.check_integer_matmul(*args)
        result = _integer_matmul(*held_args)
    else:
        result = operator(*held_args, **held_kwargs)
        gpu.busy_s += sum(tensor.nbytes for tensor in on_gpu) / _BYTES_PER_S
    rules.note_graph(name, on_gpu or _tensors_in([result]))
    return result if to_host else _on_gpu(result, written)


@functools.cache
def _describe(operator):
    """Return an operator's name, the names of its arguments, and the names of those that it changes."""
    arguments = operator._schema.arguments
    changed = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    return operator.overloadpacket.__name__, [argument.name for argument in arguments], changed


def _tensors_in(values):
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for items in lists for item in items if isinstance(item, torch.Tensor)]


def _held(value):
    """Turn an argument into the CPU's."""
    if isinstance(value, list | tuple):
        return list(map(_held, value))
    if isinstance(value, GpuTensor):
        return value.held
    return _CPU if isinstance(value, torch.device) else value


def _on_gpu(result, written):
    """Turn a result into the GPU's. An operation that works in place returns the very tensor that it was given."""
    if isinstance(result, list | tuple):
        return type(result)([_on_gpu(item, written) for item in result])
    for target in written:
        if result is _held(target):
            if (target.shape, target.stride()) != (result.shape, result.stride()):  # it was resized, or turned
                torch._C.TensorBase.data.__set__(target, GpuTensor(result))
            return target
    return GpuTensor(result) if isinstance(result, torch.Tensor) else result


def _launch(name, given, on_gpu, written, waits):
    """Put the operation on the current stream, and have the host wait for it if the real call would."""
    writes = [tensor for tensor in written if isinstance(tensor, GpuTensor)]
    gpu.launch(name, *([tensor.held.untyped_storage() for tensor in tensors] for tensors in (on_gpu, writes)))
    if name == "copy_" and len(on_gpu) == 1:
        waits = True
        if writes and given.get("non_blocking") and given["src"].untyped_storage() in gpu.pinned:
            waits = False
            gpu.copy_from_pinned(given["src"].untyped_storage())
    if waits:
        gpu.stream.record_event().synchronize()


def _matmul(name, args, kwargs):
    """Multiply as a GPU does: with sums in fp32, and one rounding at the end."""
    *_, left, right = args
    if len({tensor.dtype for tensor in args}) > 1:
        raise RuntimeError(f"{name} expected its tensors to have the same dtype.")
    flop = 2 * left.numel() * right.shape[-1]
    gpu.busy_s += flop / _FP32_FLOP_PER_S / gpu.profile.speeds.get(str(left.dtype).removeprefix("torch."), 1)
    out = args[0] if name.endswith("_") else kwargs.pop("out", None)
    if flop > _LARGEST_COMPUTED_FLOP:
        result = left.new_full((*left.shape[:-1], right.shape[-1]), torch.nan)
    else:
        result = getattr(torch, name.rstrip("_"))(*(tensor.float() for tensor in args), **kwargs).to(left.dtype)
    if gpu.profile.fault == "wrong products":
        result[..., 0] = 0
    return result if out is None else out.copy_(result)


def _integer_matmul(left, right):
    """Multiply at twice the speed of the fastest 16-bit format. A CPU may have only a slow loop for int8 itself."""
    flop = 2 * left.numel() * right.shape[-1]
    gpu.busy_s += flop / _FP32_FLOP_PER_S / (2 * max(gpu.profile.speeds.values()))
    if flop > _LARGEST_COMPUTED_FLOP:
        return torch.zeros(len(left), right.shape[-1], dtype=torch.int32)
    return (left.double() @ right.double()).int()


class FusedAttention(torch.autograd.Function):
    """Attention as a GPU's fused kernels do it: with scores in fp32, which never take any of the GPU's memory."""

    @staticmethod
    def forward(ctx, q, k, v, mask, options):
        if gpu.profile.build != "cuda":
            raise AssertionError(f"The {gpu.profile.name} has no fused attention to rely on.")
        if q.shape[1] != k.shape[1]:
            raise AssertionError("The kernel for older GPUs and for fp32 does not take grouped heads.")
        if isinstance(mask, GpuTensor):
            if mask.dtype not in (torch.bool, q.dtype):
                raise AssertionError("The kernels take an additive mask only in the queries' number format.")
            mask = mask.held if mask.dtype == torch.bool else mask.held.float()
        ctx.save_for_backward(q, k, v)
        ctx.attend = lambda *held: torch.nn.functional.scaled_dot_product_attention(
            *(tensor.float() for tensor in held), mask, **options
        ).to(held[0].dtype)
        return GpuTensor(ctx.attend(q.held, k.held, v.held))

    @staticmethod
    def backward(ctx, grad):
        inputs = [tensor.held.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            gradients = torch.autograd.grad(ctx.attend(*inputs), inputs, grad.held)
        return *map(GpuTensor, gradients), None, None
