"""Ranks that share base weights' gradients and optimizer state. Here they are threads, so that faults can be placed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.distributed import checkpoint as dcp
from trickletune.engine.errors import Paused, UserError
from trickletune.engine.hardware.ranks import Rank
from trickletune.engine.objectives.sft import Sft
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings
from trickletune.engine.spec import RunSpec
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.devices import Device
from trickletune.engine.streaming.master_weights import MasterSpec
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.training.data_parallel import Finish, MainReplica, OtherReplica
from trickletune.engine.training.rank_replica import Report
from trickletune.engine.training.replica import Replica

from tests.planning.test_memory import CPU
from tests.support.models import LAYERS, samples, worst_error

BATCH = samples([(40, 31), (12, 2), (9, 5), (15, 14), (11, 1)])  # the rank with the short ones needs more passes


class ThreadGroup:
    """`ProcessGroup`'s collectives between threads. One that the ranks do not all make alike fails."""

    def __init__(self, rank, barrier, slots):
        self.rank, self.is_intact, self._barrier, self._slots = rank, True, barrier, slots

    def _gather(self, call, value):
        self._slots[self.rank.number] = call, value
        self._barrier.wait()
        calls, values = zip(*self._slots, strict=True)
        self._barrier.wait()
        assert len(set(calls)) == 1
        return list(values)

    def all_gather_object(self, message):
        return self._gather("all gather", message)

    def broadcast_object(self, message=None):
        return self._gather("broadcast object", message)[0]

    def broadcast(self, tensors, root):
        self._combine(("broadcast", root), tensors, lambda values: values[root])

    def reduce(self, tensors, root):
        self._combine(
            ("reduce", root),
            tensors,
            lambda values: sum(values) if self.rank.number == root else torch.tensor(torch.nan),
        )

    def _combine(self, call, tensors, result):
        tensors = [tensor.detach() for tensor in tensors]
        for own, *values in zip(tensors, *self._gather(call, [each.clone() for each in tensors]), strict=True):
            own.copy_(result(values))


class Retrying:
    """An autotuner that repeats the work and changes nothing."""

    def attempt(self, work, undo):
        try:
            return work()
        except MemoryError:
            undo()
        return work()

    def after_update(self, passes, seconds):
        return


def parts(folder, method="full", on_block=lambda index, backward: None):
    trainable = MasterSpec(everything=True) if method == "full" else MasterSpec(blocks=range(1, 2))
    model = StreamedModel(folder, Layout(pass_tokens=16, micro_tokens=16), Device(), trainable)
    spec = RunSpec(settings=Settings(model="-", method=method, clip=0.5))
    return Backbone(model, on_block=on_block), Sft(), spec, Retrying()


@contextmanager
def ranks(all_parts):
    """Yield rank 0, with the others serving it."""
    size = len(all_parts)
    barrier, slots = threading.Barrier(size, timeout=60), [None] * size
    groups = [ThreadGroup(Rank(number, size), barrier, slots) for number in range(size)]

    def serve(number):
        try:
            OtherReplica(*all_parts[number], groups[number]).serve()
        except OSError as error:
            groups[number].all_gather_object(Report(error=str(error)))

    with ThreadPoolExecutor(size) as pool:
        served = [pool.submit(serve, number) for number in range(1, size)]
        main = MainReplica(*all_parts[0], groups[0])
        main.start_optimizer()
        yield main
        if groups[0].is_intact:
            groups[0].broadcast_object(Finish())
        for each in served:
            each.result()


def held(all_parts):
    """Return the gradients that each rank holds."""
    every = (backbone.model.parameters.items() for backbone, *_ in all_parts)
    return [{key: each.grad.clone() for key, each in items if each.grad is not None} for items in every]


def alone(folder, method="full"):
    replica = Replica(*parts(folder, method))
    replica.start_optimizer()
    return replica, replica.accumulate(BATCH, "", 1.0)["loss"]


def failing_once(error, when=(0, True)):
    errors = [error]

    def on_block(index, backward):
        if (index, backward) == when and errors:
            raise errors.pop()

    return on_block


def assert_gradients_are_shared_out(all_parts, expected):
    shards = held(all_parts)
    assert sum(map(len, shards)) == len(expected.model.parameters)
    [whole] = held([(expected.backbone,)])
    assert worst_error({key: value for shard in shards for key, value in shard.items()}, whole, len(whole)) < 1e-5


@pytest.mark.parametrize(
    ("family", "method", "size"),
    [
        ("llama", "full", 2),
        ("gpt2", "full", 3),
        ("mixtral", "elevator", 2),
        ("gemma4_text", "full", 2),
        ("llama", "elevator", 6),
    ],
)
def test_each_gradient_ends_whole_with_one_rank_and_all_get_the_same_step(tiny, family, method, size):
    (expected, loss), all_parts = alone(tiny(family), method), [parts(tiny(family), method) for _ in range(size)]
    with ranks(all_parts) as main:
        assert main.accumulate(BATCH, "", 1.0)["loss"] == pytest.approx(loss, rel=1e-5)
        assert len({len(backbone.passes) for backbone, *_ in all_parts}) > 1
        assert_gradients_are_shared_out(all_parts, expected)
        planner = Planner(main.spec.settings, load_shape(str(tiny(family))), replace(CPU, processes=size))
        planner = replace(planner, settings=replace(planner.settings, elevator_blocks=1))
        largest = max(sum(each.numel() for each in shard.values()) for shard in held(all_parts))
        assert planner.fitter().work.shard.owned == pytest.approx(largest, rel=0.03)
        assert main.step(1e-3, 1.0) == pytest.approx(expected.step(1e-3, 1.0), rel=1e-5)
        assert main.evaluate(BATCH).means()["loss"] == pytest.approx(expected.evaluate(BATCH).means()["loss"], rel=1e-5)
    first, *others = (list(backbone.model.parameters.values()) for backbone, *_ in all_parts)
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_a_rank_holds_others_gradients_for_only_one_block_at_a_time(tiny):
    seen = []

    def look(index, backward):
        model = all_parts[0][0].model
        foreign = {key for key, each in model.parameters.items() if each.grad is not None} - own
        seen.append(
            {block for block in range(LAYERS) if foreign & set(model.master.keys_in(model.blocks[block]))} - {index}
        )

    all_parts = [parts(tiny("llama"), on_block=look), parts(tiny("llama"))]
    with ranks(all_parts) as main:
        own = held(all_parts)[0].keys()
        main.accumulate(BATCH, "", 1.0)
    assert seen == [set()] * 2 * LAYERS


@pytest.mark.parametrize("failing", [{0}, {1}, {0, 2}])
@pytest.mark.parametrize("when", [(1, False), (0, True)])
def test_if_the_memory_runs_out_on_some_ranks_no_gradient_counts_twice(tiny, failing, when):
    hooks = [failing_once(MemoryError(), when if number in failing else None) for number in range(3)]
    all_parts = [parts(tiny("llama"), on_block=hook) for hook in hooks]
    with ranks(all_parts) as main:
        main.accumulate(BATCH, "", 1.0)
        assert_gradients_are_shared_out(all_parts, alone(tiny("llama"))[0])


@pytest.mark.parametrize("when", [(1, False), (0, True)])
def test_a_pause_inside_a_pass_still_saves_every_shard_as_torch_reads_them(tiny, tmp_path, when):
    (expected, _), pausing = alone(tiny("llama")), mock.Mock()
    expected.step(1e-3, 1.0)
    with ranks([parts(tiny("llama"), on_block=pausing), parts(tiny("llama"))]) as main:
        main.accumulate(BATCH, "", 1.0)
        main.step(1e-3, 1.0)
        pausing.side_effect = failing_once(Paused(), when)
        with pytest.raises(Paused):
            main.accumulate(BATCH, "", 1.0)
        main.save_optimizer(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("optimizer*")) == [
        f"optimizer-0000{n}-of-00002.safetensors" for n in (1, 2)
    ]
    moments = {
        f"{key}/exp_avg": expected._optimizer._adam.state[each]["exp_avg"]
        for key, each in expected.model.parameters.items()
    }
    loaded = {key: torch.empty_like(value) for key, value in moments.items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)), no_dist=True)
    assert worst_error(loaded, moments, len(moments)) < 1e-5


def test_another_ranks_failure_is_named_and_nothing_is_saved_without_its_shard(tiny):
    with ranks([parts(tiny("llama")), parts(tiny("llama"), on_block=failing_once(OSError("No disk")))]) as main:
        with pytest.raises(UserError, match="In process 2 of 2: No disk"):
            main.accumulate(BATCH, "", 1.0)
        assert not main.can_save
