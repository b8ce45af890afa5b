"""A cache that outlives a call of `generate`, against stock transformers + PEFT without any cache."""

import contextlib

import numpy as np
import pytest
import torch
from peft.helpers import rescale_adapter_scale
from trickletune.engine.errors import Stopped
from trickletune.engine.generation import decoding
from trickletune.engine.generation.decoding import KeptCache, Reply, generate
from trickletune.engine.generation.kv_cache import KeyValueCache
from trickletune.engine.generation.rows import Rows
from trickletune.engine.streaming.backbone import Backbone

from tests.support.models import FAMILIES, VOCAB, stock_base, stock_with_adapter, streamed
from tests.support.slow_tier import ENGINE

IN_THE_FAST_TIER = ("llama", "phi3", "qwen3_5_text")


def tokens(count, seed):
    return np.random.default_rng(seed).integers(3, VOCAB, size=count).tolist()


class CheckedChat:
    """Takes turns with one kept cache, and compares each of their logits with the stock model's."""

    def __init__(self, folder, scratch, monkeypatch, rows=2):
        self.model = streamed(folder, rows=rows, micro_tokens=13)
        self.stock = stock_with_adapter(self.model, stock_base(folder), scratch)
        self.kept = KeptCache(KeyValueCache(self.model, rows, 80), Rows(self.model, rows))
        self._logits, choose = [], decoding._choose

        def recording(logits, batch, samplers):
            self._logits += [(reply, reply.prompt + reply.ids, row) for reply, row in zip(batch, logits, strict=True)]
            return choose(logits, batch, samplers)

        monkeypatch.setattr(decoding, "_choose", recording)

    def reply(self, prompt, base=False, strength=1.0):
        return Reply(prompt, self.model.variant(base, strength), 3)

    @torch.no_grad()
    def turn(self, *replies):
        """Return the number of tokens that the turn's first pass computed."""
        self._logits.clear()
        advances = list(generate(Backbone(self.model), replies, (), self.kept))
        assert len(self._logits) == 3 * len(replies)
        for reply, seen, logits in self._logits:
            scaled = rescale_adapter_scale(self.stock, reply.context.strength)
            with scaled if reply.context.adapter else self.stock.disable_adapter():
                expected = self.stock(input_ids=torch.tensor([seen]), use_cache=False).logits[0, -1]
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
        return advances[0].tokens

    def stop_inside_a_pass(self, reply, passes_before):
        """Break a pass off before its last block, when the earlier blocks have written to the cache."""

        def on_block(index, backward):
            if index == len(self.model.blocks) - 1 and len(reply.ids) == passes_before:
                raise Stopped

        with pytest.raises(Stopped):
            list(generate(Backbone(self.model, on_block=on_block), [reply], (), self.kept))


def followed_up(reply, seed):
    return reply.prompt + reply.ids + tokens(6, seed)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=() if each in IN_THE_FAST_TIER else pytest.mark.slow(inputs=ENGINE))
        for each in FAMILIES
    ],
)
def test_every_logit_of_a_conversation_is_the_stock_models(tiny, tmp_path, monkeypatch, family):
    chat = CheckedChat(tiny(family), tmp_path, monkeypatch)
    base, tuned = chat.reply(tokens(10, 0), base=True), chat.reply(tokens(10, 0))
    chat.turn(base, tuned)
    for seed in (1, 2):  # the first of these crosses LongRoPE's switch
        base, tuned = chat.reply(followed_up(base, seed), base=True), chat.reply(followed_up(tuned, seed))
        computed = chat.turn(base, tuned)
    assert computed == 2 * (1 + 6)  # each reply's last token, and the new question

    tuned = chat.reply(tuned.prompt)
    assert chat.turn(tuned) == (len(tuned.prompt) if chat.model.is_recurrent else 1)  # Retry
    for passes_before in (0, 2):
        chat.stop_inside_a_pass(stopped := chat.reply(followed_up(tuned, 3)), passes_before)
        chat.turn(tuned := chat.reply(followed_up(stopped, 4)))
    chat.turn(chat.reply(tuned.prompt[:9] + tokens(3, 5) + tuned.prompt[9:]))  # another system prompt
    assert chat.turn(chat.reply(tuned.prompt, strength=0.5)) == len(tuned.prompt)


def test_new_weights_of_the_adapter_spare_only_the_base_models_row(tiny, tmp_path, monkeypatch):
    chat, prompt = CheckedChat(tiny("llama"), tmp_path, monkeypatch), tokens(20, 0)
    chat.turn(chat.reply(prompt, base=True), chat.reply(prompt))
    with torch.no_grad():
        for parameter in chat.model.parameters.values():
            parameter.mul_(-2 if parameter.shape[0] == 4 else 1)
    chat.stock = stock_with_adapter(chat.model, stock_base(tiny("llama")), tmp_path)
    chat.kept.rows.forget_tuned()
    assert chat.turn(chat.reply(prompt, base=True), chat.reply(prompt)) == 1 + 20


def test_two_conversations_can_share_one_row(tiny, tmp_path, monkeypatch):
    chat = CheckedChat(tiny("llama"), tmp_path, monkeypatch, rows=1)
    base, tuned = chat.reply(tokens(10, 0), base=True), chat.reply(tokens(10, 0))
    chat.turn(base, tuned)
    chat.turn(chat.reply(followed_up(base, 1), base=True), chat.reply(followed_up(tuned, 1)))


def test_a_turn_that_its_caller_leaves_keeps_what_it_computed(tiny, tmp_path, monkeypatch):
    chat = CheckedChat(tiny("qwen3_5_text"), tmp_path, monkeypatch, rows=1)
    with contextlib.closing(
        generate(Backbone(chat.model), [left := chat.reply(tokens(10, 0))], (), chat.kept)
    ) as passes:
        next(passes)
    assert chat.turn(chat.reply(followed_up(left, 1))) == 1 + 6
