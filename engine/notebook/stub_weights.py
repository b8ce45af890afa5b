"""Stubs for the tensors that a notebook's model does not hold. They have a shape and a type, but no values."""

from typing import Any

import torch
from torch import Tensor, nn
from trickletune.engine.errors import UserError


class WeightOnDisk(Tensor):
    """Refuses every operation, so that code which would use a frozen weight directly cannot get a wrong result."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> "WeightOnDisk":
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:  # type: ignore[override]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].shape, args[0].dtype, args[0].device)
        if func is torch.ops.aten._to_copy.default:
            moved = torch.empty(
                0, dtype=kwargs.get("dtype") or args[0].dtype, device=kwargs.get("device") or args[0].device
            )
            if (moved.dtype, moved.device) == (args[0].dtype, args[0].device):  # a device has several spellings
                return cls(args[0].shape, args[0].dtype, args[0].device)
            raise UserError(
                f"A streamed model cannot be moved or converted. It works on {args[0].device} in {args[0].dtype}. "
                "Choose others with device= and dtype= in from_pretrained. To keep a trainer on the CPU, give it "
                "use_cpu=True."
            )
        raise UserError(
            f"A streamed model's own weights stay on disk, so they cannot be read or changed directly ({func}). To "
            "merge an adapter into them, use save_pretrained_merged. Tokens cannot be added."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightOnDisk(shape={tuple(self.shape)})"


class NoLogits(WeightOnDisk):
    """Stands for the logits of a call with labels, which never exist all at once."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:  # type: ignore[override]
        raise UserError("With labels, a streamed model returns only the loss. For its logits, call it without labels.")

    def __repr__(self) -> str:  # type: ignore[override]
        return "NoLogits()"


def stub_weights(model: nn.Module, device: torch.device) -> None:
    """Replace each parameter of a meta model with a frozen stub. Tied parameters stay tied."""
    stubs: dict[int, nn.Parameter] = {}
    device = torch.empty(0, device=device).device  # with its index, as a real tensor's is
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        stub = nn.Parameter(WeightOnDisk(parameter.shape, parameter.dtype, device), requires_grad=False)
        setattr(model.get_submodule(owner), leaf, stubs.setdefault(id(parameter), stub))
