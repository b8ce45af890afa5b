"""Makes a plan from the settings, a model's shape, a device and the examples' lengths.

If the run does not fit, the plan lists changes that would make it fit. The user's settings are never changed: the plan
holds a completed copy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.data.order import oversampling_factor, total_updates
from trickletune.engine.data.packing import group_by_prefix, prefix_of_all
from trickletune.engine.data.split import REWORDING
from trickletune.engine.data.store import TokenStore
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.cores import slowdown
from trickletune.engine.hardware.rates import kind_of_work
from trickletune.engine.hardware.target import Target
from trickletune.engine.methods import LORA, QLORA
from trickletune.engine.objective_traits import SFT
from trickletune.engine.planning.adapters import describe_adapter, require_target_names
from trickletune.engine.planning.arithmetic import require_integer_products, with_fastest_arithmetic
from trickletune.engine.planning.defaults import ExampleCounts, with_defaults
from trickletune.engine.planning.draws import Draws, worst_case
from trickletune.engine.planning.duration import TIME_RANGES, run_seconds
from trickletune.engine.planning.example_sizes import example_lengths, supervised_share_of_pairs
from trickletune.engine.planning.fitting import Fitter, soft_limit
from trickletune.engine.planning.generation import GenerationFitter, mean_shared_prefix
from trickletune.engine.planning.layout import EarlierSizes, Layout
from trickletune.engine.planning.length_limit import automatic_limit, cut_text
from trickletune.engine.planning.memory import device_parts, host_bytes, phase_peaks, scratch_bytes
from trickletune.engine.planning.notes import plan_notes
from trickletune.engine.planning.objective_time import reference_seconds, whole_update_seconds
from trickletune.engine.planning.plan import Plan
from trickletune.engine.planning.remedies import Remedy, find_remedies
from trickletune.engine.planning.rollouts import with_rollouts
from trickletune.engine.planning.shapes import FAMILIES, ModelShape, target_names
from trickletune.engine.planning.sharding import with_shards
from trickletune.engine.planning.wording import approval, refusal
from trickletune.engine.planning.workload import (
    Sizes,
    TypicalUpdate,
    Workload,
    in_int8,
    stored_bytes,
    with_trained_base_weights,
)
from trickletune.engine.settings import Settings
from trickletune.engine.spec import RunSpec
from trickletune.engine.units import GIB

_SAMPLES_INSPECTED = 32
_UNIFORM_LENGTH_TOLERANCE = 0.02  # lengths count as uniform if no more than this share of the examples are shorter
_MAX_PREFIX_SHARE = 0.95  # of the mean length
_SHORTEST_LENGTH_LIMIT = 8  # that the settings accept
_CHAT_LENGTH_LIMITS = (2048, 1024, 512, 256)
_TEXT_LENGTH_LIMITS = (512, 256)


@dataclass(frozen=True)
class Planner:
    """Everything that a plan depends on. As more becomes known, callers make a copy with `dataclasses.replace`."""

    settings: Settings
    shape: ModelShape
    target: Target
    lengths: NDArray[np.int64] | None = None
    """The number of tokens in each example. Without them, every example is taken to be as long as the limit."""
    measured: Sizes | None = None
    """The real sizes of the stored weights, once they are on the disk. Until then, the shape predicts them."""
    special_tokens: tuple[int, ...] = ()
    """The ids of the tokenizer's added tokens that the examples use."""
    checkpoint: Path | None = None
    """What a run has learned so far, to resume from or to chat with: a checkpoint, an adapter or a trained model."""
    stage: int = 0
    """The stage of training that the checkpoint was saved in."""
    reply_tokens: int = 0
    """If above zero, the plan is for generating this many tokens after each prompt, and `lengths` are the prompts'."""
    shared_prefix: float = 0
    supervised_share: float = TypicalUpdate.supervised_share
    """`TypicalUpdate` describes these two, and `for_examples` measures them."""
    common_prefix: int = 0
    """The tokens that all the examples start with and can share, such as a system prompt, going by a sample of them."""
    earlier_pass_size: EarlierSizes | None = None
    store: TokenStore | None = None
    """The examples, if an objective's are more or less than their samples: pairs, or only the prompts."""
    counts: ExampleCounts | None = None
    """What kinds of example there are. Unless it is given, all the `lengths` are taken for the run's own."""
    whole_lengths: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    """The lengths that the conversations would have without a length limit, if they are known."""
    counted_updates: int | None = None
    """The run's exact length, if its split is already fixed. Otherwise that is estimated from `counts`."""
    draws: Draws | None = None
    """What tells which examples the run will meet. Without it, the plan allows for the worst case."""

    def for_examples(self, store: TokenStore) -> Self:
        """Return a planner that knows these examples' lengths and, from a sample, their prefixes and loss masks."""
        is_own = ~store.replayed & ~store.in_test_set & ~store.is_correction
        facts = store.facts[is_own]
        counts = ExampleCounts(
            own=len(facts),
            facts=int(np.count_nonzero(facts)),
            repeatable=int(store.repeatable.sum()),
            replayed=int(np.count_nonzero(store.replayed & ~store.in_test_set)),
            rewordings=int(np.count_nonzero(facts == REWORDING)),
            tested=int(store.in_test_set.sum()),
            corrections=int(store.is_correction.sum()),
            oversampling=oversampling_factor(store.sources[is_own], self.settings.shares),
        )
        traits = self.settings.objective_traits
        known = replace(self, lengths=store.lengths, counts=counts, store=None if traits.imitates else store)
        if len(store) < 2:
            return known
        known = replace(known, draws=Draws(store, spare_facts=self.settings.holdout is None))
        inspected = np.unique(np.linspace(0, len(store) - 1, _SAMPLES_INSPECTED).astype(int))
        if traits.reads == "pairs":  # a pair shares its prompt, and nothing with other pairs
            return replace(known, supervised_share=supervised_share_of_pairs(self.settings, store, inspected))
        if traits.generates:
            return known
        samples = store.read(inspected)
        tokens = sum(map(len, samples))
        tokens_saved_by_sharing = tokens - sum(map(len, group_by_prefix(samples, tokens)))
        return replace(
            known,
            shared_prefix=tokens_saved_by_sharing / (len(samples) - 1),
            common_prefix=prefix_of_all(samples),
            supervised_share=sum(sample.supervised for sample in samples) / tokens,
        )

    def for_prompts(self, prompts: Sequence[list[int]], reply_tokens: int) -> Self:
        """Return a planner for generating up to so many tokens after each of these prompts."""
        lengths = np.array([len(prompt) for prompt in prompts])
        return replace(
            self,
            settings=replace(self.settings, seq_len=max(_SHORTEST_LENGTH_LIMIT, int(lengths.max())), dropout=0),
            lengths=lengths,
            reply_tokens=reply_tokens,
            draws=None,
            store=None,
            shared_prefix=mean_shared_prefix(prompts),
        )

    @property
    def budget(self) -> int:
        return self.target.budget(self.settings.memory_gib)

    def length_limit(self, plain_text: bool = False) -> int:
        """Return the user's `seq_len`, or else the longest usual limit that fits, for data that is not known yet."""
        chosen, context = self.settings.seq_len, self.shape.context
        if chosen is None:
            limits = [min(limit, context) for limit in (_TEXT_LENGTH_LIMITS if plain_text else _CHAT_LENGTH_LIMITS)]
            return next((limit for limit in limits if self._fits_with(self.settings, {"seq_len": limit})), limits[-1])
        if chosen > context:
            raise UserError(
                f"{self.settings.model} reads at most {context:,} tokens at a time, and the length limit is "
                f"{chosen:,}. Set seq-len to {context} or less."
            )
        return chosen

    def limit_for_examples(self) -> int:
        """Return the length limit that suits `whole_lengths`, for when the user has set none."""
        assert self.lengths is not None
        return automatic_limit(
            self.whole_lengths,
            min(int(self.lengths.max()), self.shape.context),
            self.shape.context,
            lambda limit: self._fits_with(self.settings, {"seq_len": limit}),
        )

    def fitter(self) -> Fitter:
        """Return the layout search for this run, which holds the completed settings and the workload."""
        settings, work = self._complete(replace(self.settings, seq_len=self.length_limit()))
        fitter = (GenerationFitter if self.reply_tokens else Fitter)(
            settings, work, self.target, self.earlier_pass_size
        )
        return with_fastest_arithmetic(fitter, self.budget)

    def plan(self) -> Plan:
        """Return the fastest plan within the budget or, if none fits, the leanest one with its remedies."""
        fitter, target = self.fitter(), self.target
        best = fitter.best(self.budget, soft_limit(self.budget, target))
        settings, work, layout, fits = fitter.settings, fitter.work, best or fitter.leanest(), best is not None
        peaks = phase_peaks(work, layout, target)
        highest_phase = max(peaks, key=lambda phase: peaks[phase])
        peak = peaks[highest_phase]

        kind = kind_of_work(work.phases[0], settings.method, work.quantised_by_ggml, work.int8)
        tokens_per_s, seconds = self._forecast(fitter, layout, kind) if fits else (None, None)

        remedies = []
        if fits:
            verdict = approval(peak, self.budget, seconds, self._lengths_note(settings))
        else:
            remedies = find_remedies(fitter, self.budget, self.whole_lengths, partial(self._fits_with, settings))
            verdict = refusal(fitter, self.budget, self.whole_lengths, remedies)
        return Plan(
            fits=fits,
            verdict=verdict,
            peak_gib=peak / GIB,
            budget_gib=self.budget / GIB,
            parts={part: size / GIB for part, size in device_parts(work, layout, target, highest_phase).items()},
            phases={phase: size / GIB for phase, size in peaks.items()},
            tokens_per_s=tokens_per_s,
            seconds=seconds,
            speed_source=target.rates.source if target.rates and fits else None,
            updates=self._updates(settings),
            ram_gib=(host_bytes(work, layout, target) if target.traits.has_own_memory else peak) / GIB,
            remedies=remedies,
            scratch_gib=scratch_bytes(work, layout) / GIB,
            device=target.device,
            notes=list(plan_notes(fitter, layout, self._updates(settings), len(self.special_tokens))) if fits else [],
            settings=settings,
            layout=layout,
            kind_of_work=kind,
        )

    def plan_elsewhere(self) -> Plan:
        """Return the plan for another computer, where a model of an unlisted family cannot be tried first."""
        family = self.shape.model_type
        untested = None if family in FAMILIES else f"It may not train: {family} is an untested family."
        return self.plan().blocked_by(untested)

    def require_fit(self) -> Plan:
        """Return the plan, or raise its verdict as a `UserError` if it does not fit."""
        plan = self.plan()
        if not plan.fits:
            raise UserError(plan.verdict)
        return plan

    def resolve(self, plan: Plan) -> RunSpec:
        """Return what a run that follows this plan really uses."""
        dtype = "int8" if plan.settings.dtype == "int8" else plan.layout.dtype
        settings = replace(plan.settings, dtype=dtype, optimizer=plan.layout.optimizer)
        return RunSpec(
            settings=settings,
            adapter=self._adapter_to_load(settings),
            trained_weights=self.checkpoint if settings.training_method.trains_base_weights else None,
            checkpoint=self.checkpoint,
            stage=self.stage,
            special_tokens=self.special_tokens if settings.train_tokens else (),
        )

    def _adapter_to_load(self, settings: Settings) -> Path | None:
        """Return the saved adapter that the work starts from. Generation without a checkpoint uses the base model."""
        if settings.training_method.trains_base_weights:
            return None
        if self.checkpoint or self.reply_tokens:
            return self.checkpoint
        return Path(settings.from_adapter) if settings.from_adapter else None

    def _complete(self, settings: Settings) -> tuple[Settings, Workload]:
        """Return the settings with what the model, a saved adapter and the defaults decide, and their workload."""
        shape = self.shape
        trained_tokens = len(self.special_tokens) if settings.train_tokens else 0
        adapter_weights = shape.adapter_weights(settings.rank, settings.targets, trained_tokens)
        adapts_outside_blocks = False
        if adapter := self._adapter_to_load(settings):
            saved = describe_adapter(adapter)
            adapts_outside_blocks = any(layer.is_of_a_table or layer.is_of_the_projection for layer in saved.layers)
            settings = replace(settings, rank=saved.rank, alpha=saved.alpha, rslora=saved.rslora)
            settings = replace(settings, targets=saved.targets_given(settings.targets))
            settings, adapter_weights = replace(settings, train_tokens=saved.has_rows), saved.weights
        elif shape.model_type in FAMILIES and not settings.training_method.trains_base_weights:
            require_target_names(
                target_names(settings.targets), shape.layer_names(shape.has_experts), shape.has_experts
            )
        if shape.has_experts and settings.targets == "all":
            settings = replace(settings, targets="attention")
        if shape.prequantised and settings.training_method.trains_base_weights:
            raise UserError(
                f"{settings.model} is stored in 4 bits, so its own weights cannot be trained. "
                f"Choose the original model, or the method {QLORA.name}."
            )
        if shape.gguf and settings.training_method.trains_base_weights:
            raise UserError(
                f"{settings.model} is a GGUF file, which is trained by adding an adapter to it. Choose the method "
                f"{LORA.name}, or the model's safetensors version."
            )
        if shape.gguf:  # it is streamed as it is, so there is no 4-bit copy to make
            settings = replace(settings, method=LORA.name, quantize_head=False)
        if shape.prequantised:
            settings = replace(settings, method=QLORA.name, quantize_head=False)
        if self.reply_tokens:
            settings = replace(settings, dtype=settings.float_dtype, objective=SFT.name)
        settings = with_defaults(settings, shape, self._counts)
        work = self._workload(settings, adapter_weights)
        if adapts_outside_blocks:  # a LoRA there takes the same memory as trained rows do
            work = replace(work, trains_rows=True)
        if settings.dtype == "int8":
            require_integer_products(self.target)
            work = in_int8(work)
        return settings, work

    @property
    def _counts(self) -> ExampleCounts | None:
        return self.counts or (None if self.lengths is None else ExampleCounts(len(self.lengths)))

    def _workload(self, settings: Settings, adapter_weights: int) -> Workload:
        """Describe one process's work under completed settings."""
        assert settings.seq_len and settings.batch
        method, processes = settings.training_method, self.target.processes
        lengths = self._example_lengths(settings)
        drawn = self.draws.of(settings, lengths) if self.draws else None
        largest_batch, longest, mean_length = drawn or worst_case(lengths, settings.batch)
        update_tokens = int(largest_batch[-1])
        if len(largest_batch) > processes:
            # Each example goes to the rank with the fewest tokens so far. So no rank gets more than an even share of
            # the other examples, and the longest one on top.
            update_tokens += int(largest_batch[:-1].sum()) // processes
        if drawn and processes == 1 and not settings.dropout and not self.shape.is_recurrent:
            # The prefix counts once in each micro-batch. An example that lacks it after all only adds a pass.
            micro_batches = math.ceil(update_tokens / self.target.traits.micro_tokens)
            update_tokens -= self.common_prefix * max(0, len(largest_batch) - micro_batches)
        quantised = method.quantises_base
        work = Workload(
            shape=self.shape,
            sizes=self.measured or stored_bytes(self.shape, quantised, quantised and settings.quantize_head),
            trained_parameters=adapter_weights,
            trains_rows=settings.train_tokens,
            rank=settings.rank,
            dropout=settings.dropout > 0,
            quantised=quantised,
            longest=longest,
            update_tokens=max(longest, update_tokens),
            examples=len(lengths),
            lengths_vary=self.lengths is None or bool(np.mean(lengths < longest) > _UNIFORM_LENGTH_TOLERANCE),
            typical=TypicalUpdate(
                examples=math.ceil(len(largest_batch) / processes),
                length=mean_length,
                shared_prefix=min(self.shared_prefix, _MAX_PREFIX_SHARE * mean_length),
                supervised_share=self.supervised_share,
            ),
            reply_tokens=self.reply_tokens,
            buckets=self.target.traits.buckets,
        )
        if method.trains_base_weights:
            work = with_trained_base_weights(work, settings)
        if work.trains_base_weights and processes > 1:
            work = with_shards(work, settings, processes)
        if not settings.objective_traits.generates:
            return work
        # Prompts are shared out by their tokens, so a process with short ones may get more than its share of them.
        return with_rollouts(work, settings, max(1, len(largest_batch) - processes + 1))

    def _example_lengths(self, settings: Settings) -> NDArray[np.int64]:
        return example_lengths(settings, self.shape, self.store, self.lengths)

    def _updates(self, settings: Settings) -> int | None:
        """Return the number of updates in the run, or None if that depends on examples that are not counted yet."""
        if self.counted_updates:
            return self.counted_updates
        if self.lengths is None or (counts := self._counts) is None:
            return settings.steps
        assert settings.batch
        training = counts.epoch_size(
            settings.holdout or 0, settings.fact_repeats or 1, settings.correction_repeats or 1
        )
        by_tokens = settings.max_tokens and math.ceil(
            settings.max_tokens / settings.batch / self._example_lengths(settings).mean()
        )
        steps = min(filter(None, [settings.steps, by_tokens]), default=None)
        return total_updates(training, settings.batch, settings.epochs, steps)

    def _forecast(self, fitter: Fitter, layout: Layout, kind: str) -> tuple[float | None, tuple[float, float] | None]:
        """Return the tokens a second and the range of the whole time, as far as the rates and the data are known."""
        settings, work, target, rates = fitter.settings, fitter.work, self.target, self.target.rates
        if rates is None:
            return None, None
        if isinstance(fitter, GenerationFitter):
            job_s, (low, high) = (
                rates.correction_for(kind) * fitter.seconds_at(layout, rates),
                TIME_RANGES["speed test"],
            )
            return work.examples * work.reply_tokens / job_s, (low * job_s, high * job_s)
        assert work.typical and settings.batch
        factor = rates.correction_for(kind) * target.processes_per_device * slowdown(target, settings)
        update_s = factor * whole_update_seconds(settings, work, layout, target, rates)
        length = work.typical.length
        if work.rollouts:  # as a step event counts them: each prompt once, and all its replies
            length += (settings.group_size - 1) * work.typical.supervised_share * length
        tokens_per_s = min(settings.batch, work.examples) * length / update_s
        if self.lengths is None:
            return tokens_per_s, None
        evaluates = bool(settings.holdout or (self.counts and self.counts.tested))
        updates = self._updates(settings) or 0
        low, high = run_seconds(settings, work, rates, update_s, updates, evaluates)
        reference_s = factor * reference_seconds(settings, work, layout, target, rates, updates)
        reference_s = min(reference_s, low / 2) if settings.minutes else reference_s  # a time limit cuts it short too
        return tokens_per_s, (low + reference_s, high + reference_s)

    def _lengths_note(self, settings: Settings) -> str:
        """Say what length the estimate assumes or, once the examples are known, how many of them are cut."""
        assert settings.seq_len
        if self.lengths is None and self.settings.seq_len is None:
            return f"That is for examples of up to {settings.seq_len:,} tokens."
        return cut_text(self.whole_lengths, settings.seq_len)

    def _fits_with(self, settings: Settings, changes: Remedy) -> bool:
        """Return whether the run would fit with these changes, whichever examples it draws.

        Measured sizes are ignored, because the method may change.
        """
        settings, work = replace(self, measured=None, draws=None)._complete(replace(settings, **changes))
        return Fitter(settings, work, self.target).starting_layout(self.budget) is not None
