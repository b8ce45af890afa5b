"""Batched decoding against stock transformers + PEFT, which sees one whole sequence at a time and has no cache."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch
from trickletune.engine.generation import decoding
from trickletune.engine.generation.decoding import Reply, generate
from trickletune.engine.hardware.buckets import Buckets
from trickletune.engine.streaming import loaders
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.context import NO_ADAPTER
from trickletune.engine.streaming.devices import Device

from tests.support.models import FAMILIES, VOCAB, samples, stock_base, stock_with_adapter, streamed

PREFIXED = ["llama", "qwen3_5_text"]


def tokens(count, seed):
    return np.random.default_rng(seed).integers(3, VOCAB, size=count).tolist()


def run(model, replies, stop_ids=()):
    return list(generate(Backbone(model), replies, stop_ids))


def awkward_replies(model):
    """Prompts that branch at several depths, repeat and contain each other, on both sides of longrope's switch."""
    system, tuned = tokens(9, 0), model.context()
    question = system + tokens(12, 1)
    prompts = [question, question, question + tokens(5, 2), system + tokens(3, 3), question[:19], [7], tokens(30, 4)]
    prompts += [system + tokens(4, 5), question[:12] + tokens(12, 6), question]
    replies = [Reply(prompt, tuned, 2 + 5 * number % 9) for number, prompt in enumerate(prompts)]
    return [*replies, Reply(question, NO_ADAPTER, 6), Reply(system + tokens(2, 7), NO_ADAPTER, 8)]


@torch.no_grad()
def check_every_logit(model, replies, stock, monkeypatch):
    logits, choose = {reply: [] for reply in replies}, decoding._choose

    def recording(batch_logits, batch, samplers):
        for reply, row in zip(batch, batch_logits, strict=True):
            logits[reply].append(row)
        return choose(batch_logits, batch, samplers)

    monkeypatch.setattr(decoding, "_choose", recording)
    run(model, replies)
    for reply in replies:
        seen = [torch.tensor([reply.prompt + reply.ids[:count]]) for count in range(reply.max_new_tokens)]
        with stock.disable_adapter() if reply.context is NO_ADAPTER else contextlib.nullcontext():
            expected = torch.stack([stock(input_ids=ids, use_cache=False).logits[0, -1] for ids in seen])
        torch.testing.assert_close(torch.stack(logits[reply]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_logit_is_the_stock_models_while_replies_take_turns(tiny, tmp_path, monkeypatch, family):
    model = streamed(tiny(family), rows=5, micro_tokens=13, pass_tokens=45)
    stock = stock_with_adapter(model, stock_base(tiny(family)), tmp_path)
    check_every_logit(model, awkward_replies(model), stock, monkeypatch)


@pytest.mark.parametrize("family", ["mistral", "phi3", "mixtral", "qwen3_5_text", "gemma4_text"])
def test_length_buckets_change_no_logit(tiny, tmp_path, monkeypatch, family):
    device = Device(fused_attention=False)
    device.traits = dataclasses.replace(device.traits, is_gpu=True, buckets=Buckets(enabled=True))
    model = streamed(tiny(family), device, rows=20)
    stock = stock_with_adapter(model, stock_base(tiny(family)), tmp_path)
    check_every_logit(model, awkward_replies(model), stock, monkeypatch)


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_a_prompt_of_several_attention_chunks_beside_short_ones(tiny, tmp_path, monkeypatch, family):
    model = streamed(tiny(family), micro_tokens=400)
    replies = [Reply(tokens(length, length), model.context(), 3) for length in (450, 20, 5)]
    check_every_logit(model, replies, stock_with_adapter(model, stock_base(tiny(family)), tmp_path), monkeypatch)


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3", "gpt2"])
def test_generation_is_the_stock_models_greedy_reply(tiny, tmp_path, family):
    folder = tiny(family, tie_word_embeddings=False)  # a random model with a tied head only repeats its last token
    model, ids = streamed(folder), samples()[1].ids.tolist()
    stock = stock_with_adapter(model, stock_base(folder), tmp_path)
    tuned = model.context()
    replies = [Reply(ids, tuned, 14), Reply(ids[:4], tuned, 14), Reply(ids, NO_ADAPTER, 14), Reply(ids[2:], tuned, 14)]
    assert len(run(model, replies)) == 14  # crosses the sliding window, and longrope's switch
    for reply in replies:
        with stock.disable_adapter() if reply.context is NO_ADAPTER else contextlib.nullcontext():
            seen = [torch.tensor([reply.prompt + reply.ids[:n]]) for n in range(14)]
            assert reply.ids == [int(stock(input_ids=x, use_cache=False).logits[0, -1].argmax()) for x in seen]
    assert replies[0].ids != replies[2].ids

    short, stop = Reply(ids, tuned, 14), replies[0].ids[5]
    run(model, [short], {stop})
    assert (short.ids, short.stopped) == (replies[0].ids[: replies[0].ids.index(stop)], True)


@pytest.mark.parametrize("family", PREFIXED)
def test_a_system_prompt_and_a_repeated_prompt_are_computed_once(tiny, family):
    model, system = streamed(tiny(family)), tokens(20, 0)
    prompts = [system + tokens(10, 1)] * 4 + [system + tokens(7, 2)] * 4
    [advance] = run(model, [Reply(prompt, model.context(), 1) for prompt in prompts])
    assert advance.tokens == 20 + 10 + 7 + 6  # each repeat computes its last token, for its logits


def test_a_later_reply_finds_the_system_prompt_that_a_finished_one_left(tiny):
    model, system = streamed(tiny("llama"), rows=1), tokens(20, 0)
    replies = [Reply(system + tokens(5, seed), model.context(), 1) for seed in (1, 2, 3)]
    assert [advance.tokens for advance in run(model, replies)] == [25, 5, 5]


def test_a_waiting_reply_takes_a_finished_row_in_the_very_next_pass(tiny):
    model = streamed(tiny("llama"), rows=2)
    replies = [Reply(tokens(9 - number, number), model.context(), limit) for number, limit in enumerate([6, 2, 1, 3])]
    growing = [[replies.index(reply) for reply in advance.replies] for advance in run(model, replies)]
    assert growing == [[0, 1], [0, 1], [0, 2], [0, 3], [0, 3], [0, 3]]


def test_a_pass_takes_no_more_prompts_than_its_limit_allows(tiny):
    model = streamed(tiny("llama"), pass_tokens=25)
    replies = [Reply(tokens(length, length), model.context(), 2) for length in (30, 12, 11, 10)]
    assert [advance.tokens for advance in run(model, replies)] == [30, 1 + 12 + 11, 2 + 10, 1]


def test_the_caller_can_end_a_running_reply_and_a_waiting_one(tiny):
    model = streamed(tiny("llama"), rows=1)
    replies = [Reply(tokens(length, length), model.context(), 4) for length in (7, 6, 5)]
    for _ in generate(Backbone(model), replies, ()):
        replies[0].stopped = replies[1].stopped = True
    assert [len(reply.ids) for reply in replies] == [1, 0, 4]


def test_a_pass_reads_each_weight_once_for_all_its_replies(tiny, monkeypatch):
    model, reads, map_span = streamed(tiny("llama"), rows=5, micro_tokens=13), [], loaders.map_span
    monkeypatch.setattr(loaders, "map_span", lambda span: reads.append(span) or map_span(span))
    passes = len(run(model, awkward_replies(model)))
    assert {reads.count(span) for span in reads} == {passes}
