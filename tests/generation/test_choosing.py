"""The search for the likeliest label, against scoring every label in full with stock transformers + PEFT."""

import contextlib

import numpy as np
import pytest
import torch
from trickletune.engine.generation.choosing import Choices, Search
from trickletune.engine.generation.decoding import Reply, generate
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.context import NO_ADAPTER

from tests.support.models import VOCAB, stock_base, stock_with_adapter, streamed

STOP = 2
LABELS = [[5, 6, STOP], [5, 7, STOP], [5, 7, 8, STOP], [9, 6, 4, 3, STOP], [9, 6, 4, 5, STOP], [10, 11, STOP]]
LABELS += [[10, 12, STOP]]


@torch.no_grad()
def probabilities(stock, prompt):
    totals = []
    for label in LABELS:
        logits = stock(input_ids=torch.tensor([prompt + label]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        allowed = torch.full_like(logits, -torch.inf)
        for place in range(len(label)):
            allowed[place, [other[place] for other in LABELS if other[:place] == label[:place]]] = 0
        totals.append((logits + allowed).softmax(-1)[range(len(label)), label].prod())
    return torch.stack(totals)


@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral", "qwen3_5_text"])
def test_the_choice_and_its_confidence_are_those_of_scoring_every_label(tiny, tmp_path, family):
    model = streamed(tiny(family), rows=4, micro_tokens=13, pass_tokens=45)
    stock, draw = stock_with_adapter(model, stock_base(tiny(family)), tmp_path), np.random.default_rng(0)
    system, choices, tuned = draw.integers(3, VOCAB, 9).tolist(), Choices(LABELS), model.context()
    prompts = [system + draw.integers(3, VOCAB, length).tolist() for length in (1, 4, 4, 9, 12)] + [[7], [8, 9]]
    searches = [
        Reply(prompt, context, choices.longest, search=Search(choices))
        for prompt in prompts
        for context in (tuned, NO_ADAPTER)
    ]
    list(generate(Backbone(model), [*searches, Reply(prompts[0], tuned, 9)], [STOP]))
    for reply in searches:
        with stock.disable_adapter() if reply.context is NO_ADAPTER else contextlib.nullcontext():
            expected = probabilities(stock, reply.prompt)
        assert reply.search.best == (int(expected.argmax()), pytest.approx(float(expected.max()), abs=1e-4))
    assert len({reply.search.best[0] for reply in searches}) > 1


def walk(search, likely):
    """Give the search logits in which these tokens are all but certain, and return the prefixes that it asks about."""
    asked = []
    while search.prefix is not None:
        asked.append(search.prefix)
        search.advance(torch.zeros(VOCAB).index_fill(0, torch.tensor(likely[search.prefix]), 20))
    return asked


def test_a_model_that_is_sure_computes_only_the_forks_of_its_label():
    search = Search(Choices(LABELS))
    assert walk(search, {(): [9], (9, 6, 4): [5]}) == [(), (9, 6, 4)]
    assert search.best == (4, pytest.approx(1))


def test_a_start_that_several_labels_share_does_not_win_by_their_sum():
    search = Search(Choices([[5, 6, STOP], [5, 7, STOP], [9, 6, 4, 3, STOP]]))
    search.advance(torch.zeros(VOCAB).index_fill(0, torch.tensor([5]), 0.5))
    walk(search, {(5,): [6, 7]})
    assert search.best == (2, pytest.approx(0.3775, abs=1e-4))
