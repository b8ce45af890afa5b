"""Describes the work of a run in the terms that the memory and time models need."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from trickletune.engine.hardware.buckets import EXACT_LENGTHS, Buckets
from trickletune.engine.hardware.rates import Phase
from trickletune.engine.planning.layout import Layout
from trickletune.engine.planning.shapes import NF4_BYTES, Block, ModelShape
from trickletune.engine.planning.stages import training_stages
from trickletune.engine.settings import Settings
from trickletune.engine.weights import int8_format
from trickletune.engine.weights.gguf.tensors import QUANTISED_TYPES


class Sizes(NamedTuple):
    """The stored bytes of the pieces in which frozen weights are streamed. Each is the largest of its kind."""

    block: int = 0
    """A decoder block's matrices, including all its experts."""
    unit: int = 0
    """A block's matrices without its experts, which is what the window loads at once."""
    expert: int = 0
    head: int = 0


class Shard(NamedTuple):
    """A data-parallel rank's part of the trained base weights, as numbers of weights."""

    owned: int
    """Those whose gradients and optimizer state it keeps."""
    in_transit: int
    """Other ranks' weights whose gradients it holds for a while: one block's, and those outside the blocks."""


@dataclass(frozen=True, kw_only=True)
class TypicalUpdate:
    """An average update on one process. Time is estimated for this, and memory for the largest update."""

    examples: int
    length: float
    """The mean number of tokens in an example."""
    shared_prefix: float = 0
    """The number of tokens at the start of each example that the others have too, such as a system prompt."""
    supervised_share: float = 0.7
    """The share of the tokens that the loss covers."""

    @property
    def tokens(self) -> float:
        return self.examples * self.length


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What one process has to compute. How it spends its memory on that is the `Layout`."""

    shape: ModelShape
    sizes: Sizes
    """The sizes of the frozen weights. They are all zero in full fine-tuning, which freezes nothing."""
    trained_parameters: int
    """The number of weights in the adapter, or the most base weights that are trained at any one time."""
    shard: Shard | None = None
    """This process's part of them, if several processes train base weights."""
    largest_trained: int = 0
    """The number of weights in the largest trained tensor of the base model. It is zero for an adapter."""
    backward_depths: tuple[int, ...] = ()
    """For each stage of a sweep, how many blocks the backward pass goes through. It is empty for an adapter."""
    trains_rows: bool = False
    """Rows of the embeddings and of the head are trained: a few in an adapter, or all in full fine-tuning."""
    rank: int
    dropout: bool
    quantised: bool
    int8: bool = False
    """Training multiplies by an int8 copy of the frozen weights. Evaluation uses the weights themselves."""
    longest: int
    """The number of tokens in the longest example that the run meets."""
    update_tokens: int
    """The number of tokens in the largest update that the run meets."""
    examples: int = 0
    """The number of examples in the data or, for generation, of prompts."""
    lengths_vary: bool = True
    """The examples differ in length, as all but windows of plain text do."""
    typical: TypicalUpdate | None = None
    """The update whose time is estimated. Without one, the largest update is timed."""
    reply_tokens: int = 0
    """The most tokens to generate for each prompt, or zero for training."""
    buckets: Buckets = EXACT_LENGTHS
    """The lengths that the device pads to."""
    rollouts: "Workload | None" = None
    """The generation with which each update of a run on rewards begins."""
    keeps_reference_adapter: bool = False
    """A frozen copy of the starting adapter stays in memory."""

    @property
    def phases(self) -> tuple[Phase, ...]:
        """The kinds of work that take turns in the same memory, with the main one first."""
        if self.rollouts:
            return "train", "evaluate", "generate"
        return ("generate",) if self.reply_tokens else ("train", "evaluate")

    @property
    def trains_base_weights(self) -> bool:
        return bool(self.backward_depths)

    @property
    def optimized_parameters(self) -> int:
        """The number of weights whose gradients and optimizer state this process keeps."""
        return self.shard.owned if self.shard else self.trained_parameters

    @property
    def quantised_by_ggml(self) -> bool:
        """The weights are in a GGUF, and most of them are in one of its quantised types."""
        return bool(self.shape.gguf and self.shape.gguf.main_type in QUANTISED_TYPES)

    @property
    def dequantises_nf4(self) -> bool:
        """Each of an update's products first unpacks its NF4 weight."""
        return self.quantised and not self.int8

    @property
    def trains_whole_head(self) -> bool:
        return self.trains_base_weights and self.trains_rows

    @property
    def largest_saved_weights(self) -> int:
        """The most weights that saving a checkpoint copies at once: one base tensor, or the whole adapter."""
        return self.largest_trained or self.trained_parameters

    @property
    def longest_sequence(self) -> int:
        """The most tokens in an example, or in a prompt with its reply."""
        return max(self.longest, min(self.longest + self.reply_tokens, self.shape.context))

    def rows(self, layout: Layout) -> int:
        """Return the number of rows in generation's KV cache."""
        return min(layout.rows, self.examples)

    def pass_tokens(self, layout: Layout) -> int:
        """Return the number of tokens in the largest pass, with any padding."""
        return self.buckets.most_tokens(self._real_pass_tokens(layout), layout.micro_tokens)

    def micro_batch_tokens(self, layout: Layout) -> int:
        """Return the number of tokens in the largest micro-batch, with any padding. Only a prompt is ever split."""
        tokens = min(layout.micro_tokens, self._real_pass_tokens(layout))
        return self.buckets.tokens(tokens if self.reply_tokens else max(self.longest, tokens))

    def _real_pass_tokens(self, layout: Layout) -> int:
        """Return the examples' tokens in the largest pass, which takes each of them whole."""
        if self.reply_tokens:  # some sequences that are read from their start, and a token of every other row
            rows, sequence = self.rows(layout), self.longest_sequence
            return min(max(layout.pass_tokens, sequence) + rows, rows * sequence)
        return max(self.longest, min(layout.pass_tokens, self.update_tokens))


def stored_bytes(shape: ModelShape, quantised: bool, quantised_head: bool) -> Sizes:
    """Predict the sizes of the stored weights from the model's shape, before the weights are downloaded."""
    if stored := shape.gguf:
        return Sizes(stored.block_bytes, stored.unit_bytes, stored.expert_bytes, stored.head_bytes)
    weight_bytes = NF4_BYTES if quantised else shape.stored_bytes
    expert_weight_bytes = shape.stored_bytes if shape.fused_experts else weight_bytes

    def block_bytes(block: Block) -> int:
        return int(block.linear_weights * weight_bytes + block.experts * block.expert_weights * expert_weight_bytes)

    return Sizes(
        block=shape.max_over_blocks(block_bytes),
        unit=int(shape.max_over_blocks(lambda block: block.linear_weights) * weight_bytes),
        expert=int(shape.max_over_blocks(lambda block: block.expert_weights) * expert_weight_bytes),
        head=int(shape.head_weights * (NF4_BYTES if quantised_head else shape.stored_bytes)),
    )


def in_int8(work: Workload) -> Workload:
    """Turn an adapter's workload into that of a run in int8. Its window has to hold either form of each weight."""
    shape = work.shape
    copy = Sizes(
        block=shape.max_over_blocks(lambda block: _int8_unit(block) + block.experts * _int8_expert(block, shape)),
        unit=shape.max_over_blocks(_int8_unit),
        expert=shape.max_over_blocks(lambda block: _int8_expert(block, shape)),
        head=_int8_bytes(shape.vocab, shape.hidden, is_head=True),
    )
    return replace(work, int8=True, sizes=Sizes(*map(max, work.sizes, copy)))


def int8_copy_bytes(shape: ModelShape) -> int:
    """Return the size on disk of the model's int8 copy."""
    blocks = shape.sum_over_blocks(lambda block: _int8_unit(block) + block.experts * _int8_expert(block, shape))
    return blocks + _int8_bytes(shape.vocab, shape.hidden, is_head=True)


def _int8_bytes(outputs: int, inputs: int, is_head: bool = False) -> int:
    return int8_format.stored_bytes(outputs, inputs, int8_format.rows_per_tile(inputs, is_head))


def _int8_unit(block: Block) -> int:
    return sum(_int8_bytes(outputs, inputs) for inputs, outputs in block.linears())


def _int8_expert(block: Block, shape: ModelShape) -> int:
    if not block.experts:
        return 0
    return 2 * _int8_bytes(block.expert_width, shape.hidden) + _int8_bytes(shape.hidden, block.expert_width)


def with_trained_base_weights(work: Workload, settings: Settings) -> Workload:
    """Turn an adapter's workload into that of a method that trains the base weights."""
    shape, work = work.shape, replace(work, trained_parameters=0, trains_rows=False, rank=0, dropout=False)
    if work.reply_tokens:  # for generation, trained weights are streamed like any others
        return work

    def largest_tensor(block: Block) -> int:
        experts_in_a_tensor = block.experts if shape.fused_experts else 1
        return max(block.expert_weights * experts_in_a_tensor, block.largest_linear_weights)

    sweep = training_stages(replace(settings, sweeps=1), shape.layers)
    work = replace(
        work,
        backward_depths=tuple(shape.layers - stage.start for stage in sweep),
        largest_trained=shape.max_over_blocks(largest_tensor),
        trained_parameters=max(sum(shape.blocks[index].parameters for index in stage) for stage in sweep),
    )
    if not settings.training_method.trains_embeddings:
        return work
    largest = max(work.largest_trained, shape.head_weights, shape.table_weights)
    return replace(work, sizes=Sizes(), trained_parameters=shape.parameters, largest_trained=largest, trains_rows=True)
