"""The other ranks of a data-parallel run: how rank 0 starts them, and what each of them does.

Under torchrun they have been started already, with the same command as rank 0.
"""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from trickletune.engine.data.store import TokenStore
from trickletune.engine.data.summary import Summary
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.imports import importing_torch
from trickletune.engine.hardware.ownership import exclusive_device
from trickletune.engine.hardware.ranks import Rank, own_rank, torchrun_rank
from trickletune.engine.hardware.target import find_target
from trickletune.engine.observer import Observer, Unobserved
from trickletune.engine.planning.estimate import planner_for_store
from trickletune.engine.planning.planner import Planner
from trickletune.engine.runs.fingerprint import check_model, model_folder
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.engine.tasks import end_with, no_progress, python_command, python_environment
from trickletune.engine.workers.faults import explain

if TYPE_CHECKING:
    from trickletune.engine.training.process_group import ProcessGroup

_POLL_S = 0.1


@dataclass(frozen=True, kw_only=True)
class _Setup:
    """Rank 0's first broadcast, from which the other ranks open the same model in the same state."""

    run: Path
    settings: Settings
    float_dtype: str
    """The floating-point format, which a run in int8 does not have in its settings."""
    checkpoint: Path | None
    stage: int
    host: str
    host_free_bytes: int
    """The free RAM of rank 0's computer before any rank had taken some."""
    use_nccl: bool


@contextmanager
def other_ranks(run: Run, planner: Planner, observer: Observer) -> Iterator["ProcessGroup | None"]:
    """Start the run's other ranks, if it has any, and yield the process group. They end when the block does."""
    rank, target = own_rank(planner.settings.processes), planner.target
    if rank.size == 1:
        yield None
        return
    import torch.distributed as dist
    from trickletune.engine.training.data_parallel import Finish
    from trickletune.engine.training.process_group import LostContact, ProcessGroup

    with ExitStack() as stack:
        group = ProcessGroup(rank, None if torchrun_rank() else _launch(run, rank.size, observer, stack))
        plan = planner.require_fit()
        resolved = planner.resolve(plan).settings
        setup = _Setup(
            run=run.folder,
            settings=replace(planner.settings, dtype=resolved.dtype, optimizer=resolved.optimizer),
            float_dtype=plan.layout.dtype,
            checkpoint=planner.checkpoint,
            stage=planner.stage,
            host=socket.gethostname(),
            host_free_bytes=target.host_free_bytes,
            use_nccl=target.traits.uses_nccl and dist.is_nccl_available(),
        )
        group.broadcast_object(setup)
        if setup.use_nccl:
            group.use_nccl()
        yield group
        with suppress(LostContact):  # the work is done
            group.broadcast_object(Finish())
            group.close()


def _launch(run: Run, size: int, observer: Observer, stack: ExitStack) -> Any:
    """Start the processes, and return the rendezvous store once all of them have reached it. They talk on loopback."""
    from trickletune.engine.training.process_group import LostContact, rendezvous_store

    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == "127.0.0.1" for address in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = name
    path = str(Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))) / "rendezvous")
    store, log, processes = rendezvous_store(path), stack.enter_context(run.log_file.open("ab")), []
    for number in range(1, size):
        command = python_command(launched_rank, path, str(number), str(size), str(os.getpid()))
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=python_environment())
        processes.append(stack.enter_context(process))
        stack.callback(process.kill)
    while not store.check([f"here/{number}" for number in range(1, size)]):
        observer.check()
        if any(process.poll() is not None for process in processes):
            raise LostContact
        time.sleep(_POLL_S)
    return store


def launched_rank(rendezvous: str, number: str, processes: str, parent: str) -> None:
    """Be one of the processes that rank 0 starts."""
    end_with(int(parent))
    serve_rank(own_rank(int(processes), int(number)), rendezvous)


def serve_rank(rank: Rank, rendezvous: str | None = None) -> bool:
    """Carry out rank 0's commands, and return whether the run finished. If it did not, rank 0 knows why."""
    # A restart or torchrun signals every rank. Only rank 0 heeds that, and it needs the others' state in order to save.
    for ignored in filter(None, (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", None))):
        signal.signal(ignored, signal.SIG_IGN)
    with importing_torch("auto"):  # rank 0 has yet to say which device
        from trickletune.engine.training.process_group import LostContact, ProcessGroup, rendezvous_store
        from trickletune.engine.training.rank_replica import Report

    store = rendezvous_store(rendezvous) if rendezvous else None
    if store:
        store.set(f"here/{rank.number}", "")
    with suppress(LostContact):
        group = ProcessGroup(rank, store)
        setup = group.broadcast_object()
        assert isinstance(setup, _Setup)
        if setup.use_nccl:
            group.use_nccl()
        try:
            _open_and_serve(group, setup)
        except LostContact:
            raise
        except Exception as error:
            group.all_gather_object(Report(error=explain(error, Run(setup.run))))
        else:
            group.close()
            return True
    return False


def _open_and_serve(group: "ProcessGroup", setup: _Setup) -> None:
    from trickletune.engine.hardware.sharing import share_computer
    from trickletune.engine.objectives.registry import objective_for
    from trickletune.engine.streaming.backbone import Backbone
    from trickletune.engine.streaming.opening import open_model
    from trickletune.engine.training.data_parallel import OtherReplica

    run = Run(setup.run)
    if not run.data_folder.is_dir():
        raise UserError(f"{run.folder} cannot be seen from here. Put the run on a drive that all the computers share.")
    folder, target = model_folder(run), find_target(setup.settings.device, group.rank)
    if setup.host != socket.gethostname():
        check_model(run, folder, no_progress)
    else:
        free_bytes = setup.host_free_bytes if target.traits.is_cpu else target.free_bytes
        target = replace(target, host_free_bytes=setup.host_free_bytes, free_bytes=free_bytes)
    share_computer(setup.settings.keep_usable)
    store, target = TokenStore(run.data_folder), replace(target, fast_dtype=setup.float_dtype)
    planner = planner_for_store(setup.settings, store, Summary.open(run.data_folder), folder, target)
    with ExitStack() as stack:
        if target.traits.is_gpu:  # rank 0 holds the CPU's lock for all the ranks
            stack.enter_context(exclusive_device(target.device))
        opened = open_model(replace(planner, checkpoint=setup.checkpoint, stage=setup.stage), folder, Unobserved())
        backbone = Backbone(opened.model, run.folder)
        OtherReplica(
            backbone, objective_for(opened.spec, store, opened.model), opened.spec, opened.autotuner, group
        ).serve()
