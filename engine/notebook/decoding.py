"""The decoding loop that a notebook's `generate` hands to transformers.

transformers prepares the logits processors and the stopping criteria, so its options all mean what they usually do. The
logits come from the engine's KV cache, with one trip through the weights for all the rows' next tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput
from trickletune.engine.generation.forward import next_logits
from trickletune.engine.generation.kv_cache import KeyValueCache
from trickletune.engine.generation.rows import Rows
from trickletune.engine.notebook.arguments import cannot_honour, refuse_unless_default
from trickletune.engine.notebook.batches import Batch
from trickletune.engine.notebook.forward import Forward

_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_OTHER_WAYS = ("num_beams", "penalty_alpha", "guidance_scale", "prompt_lookup_num_tokens", "dola_layers")


class _Sequences:
    """Some growing sequences, each with a row of one KV cache."""

    def __init__(self, forward: Forward, prompts: list[list[int]], reply_tokens: int) -> None:
        model = forward.streamed.model
        self._backbone, self._context = forward.streamed.backbone(), forward.context
        self._cache = KeyValueCache(model, len(prompts), max(map(len, prompts)) + reply_tokens)
        self._rows, self._ids = Rows(model, len(prompts)), prompts
        self._waiting = list(range(len(prompts)))
        self._in_row: dict[int, int] = {}

    def next_logits(self) -> Tensor:
        """Return the logits that follow each sequence, as (sequences, vocabulary). An ended one's are zero."""
        model = self._backbone.model
        logits = torch.zeros(len(self._ids), model.head.stored.shape[0], device=model.device.torch)
        while True:
            while self._waiting and (row := self._rows.admit(self._ids[self._waiting[0]], self._context)) is not None:
                self._in_row[row] = self._waiting.pop(0)
            if not (feeds := self._rows.take_feeds()):
                return logits
            fed = [self._in_row[row] for row in sorted({feed.row for feed in feeds})]
            logits[fed] = next_logits(self._backbone, self._cache, feeds)

    def append(self, tokens: list[int], has_ended: list[bool]) -> None:
        for row, sequence in list(self._in_row.items()):
            self._ids[sequence].append(tokens[sequence])
            if not has_ended[sequence] and self._rows.can_extend(row):
                self._rows.extend(row, tokens[sequence], self._context)
                continue
            self._rows.release(row)
            del self._in_row[row]
            if not has_ended[sequence]:
                self._waiting.append(sequence)


@dataclass(frozen=True)
class Decoder:
    """A `custom_generate` for transformers, which decodes greedily or by sampling."""

    forward: Forward
    streamer: Any
    needs_whole_batch: Sequence[str]
    """The caller's arguments that could tell if the prompts took turns, since they number the rows or keep a state."""

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> Any:
        config = generation_config
        options = {name: getattr(config, name, None) for name in (*_OUTPUTS, *_OTHER_WAYS)}
        refuse_unless_default(
            "generate", options, dict.fromkeys(_OUTPUTS, (False,)) | dict.fromkeys(_OTHER_WAYS[:1], (1,))
        )
        batch = Batch(input_ids, kwargs.get("attention_mask"), None, torch.tensor(True))
        prompts = [sample.ids.tolist() for sample in batch.samples]
        if len(prompts) < len(input_ids):
            raise cannot_honour("a prompt with no tokens", "Give each row of the attention_mask a one.")
        reply_tokens, streamed = config.max_length - input_ids.shape[1], self.forward.streamed
        rows = streamed.arrange_for_generation(prompts, reply_tokens, self.forward.adapter_weights)
        if self.needs_whole_batch and rows < len(prompts):
            raise cannot_honour(
                f"{self.needs_whole_batch[0]} for so many prompts", f"Give {rows} at a time, which fit."
            )
        waves = [
            self._decode(
                input_ids[first : first + rows],
                _Sequences(self.forward, prompts[first : first + rows], reply_tokens),
                logits_processor,
                stopping_criteria,
                config,
            )
            for first in range(0, len(prompts), rows)
        ]
        if self.streamer:
            self.streamer.end()
        padding = 0 if config._pad_token_tensor is None else int(config._pad_token_tensor)
        sequences = torch.nn.utils.rnn.pad_sequence([row for wave in waves for row in wave], True, padding)
        return GenerateDecoderOnlyOutput(sequences=sequences) if config.return_dict_in_generate else sequences

    def _decode(self, ids: Tensor, sequences: _Sequences, process: Any, should_stop: Any, config: Any) -> Tensor:
        """Return the rows of `ids` with their replies, each followed by padding once it has ended."""
        has_ended = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
        while not has_ended.all():
            scores = process(ids, sequences.next_logits().to(ids.device))
            tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
            if config._pad_token_tensor is not None:
                tokens = torch.where(has_ended, config._pad_token_tensor, tokens)
            ids = torch.cat([ids, tokens[:, None]], dim=1)
            if self.streamer:
                self.streamer.put(tokens.cpu())
            has_ended |= should_stop(ids, None)
            sequences.append(tokens.tolist(), has_ended.tolist())
        return ids
