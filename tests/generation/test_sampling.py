"""Sampled replies against transformers' own `generate`."""

import math

import pytest
import torch
from transformers import TopPLogitsWarper
from trickletune.engine.errors import UserError
from trickletune.engine.generation.decoding import Reply, generate
from trickletune.engine.generation.options import Sampling
from trickletune.engine.generation.sampling import _nucleus
from trickletune.engine.streaming.backbone import Backbone

from tests.support.models import samples, stock_base, stock_with_adapter, streamed


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.5},
        {"top_p": 0.6},
        {"top_k": 3},
        {"temperature": 1.5, "top_p": 0.8, "top_k": 40, "repetition_penalty": 1.7},
        {"repetition_penalty": 5.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "phi3"])  # a reply that crosses longrope's switch keeps its generator
def test_each_reply_of_a_batch_is_what_transformers_samples_alone_from_its_seed(tiny, tmp_path, family, options):
    model, prompts = streamed(tiny(family), rows=2), [sample.ids.tolist() for sample in samples()[:3]]
    stock = stock_with_adapter(model, stock_base(tiny(family)), tmp_path)
    stock.generation_config.eos_token_id = None
    replies = [Reply(ids, model.context(), 12, Sampling(seed=seed, **options)) for seed, ids in enumerate(prompts)]
    greedy = [Reply(ids, model.context(), 12) for ids in prompts]
    list(generate(Backbone(model), replies + greedy, ()))
    for seed, reply in enumerate(replies):
        ids, do_sample = torch.tensor([reply.prompt]), options.keys() != {"repetition_penalty"}
        torch.manual_seed(seed)
        given = {"attention_mask": torch.ones_like(ids), "do_sample": do_sample, "top_k": 0, "use_cache": False}
        assert reply.ids == stock.generate(input_ids=ids, max_new_tokens=12, **given | options)[0, -12:].tolist()
    assert [reply.ids for reply in replies] != [reply.ids for reply in greedy]


def test_replies_without_a_seed_differ(tiny):
    model = streamed(tiny("llama"))
    replies = [Reply([5, 6], model.context(), 20, Sampling(temperature=5)) for _ in range(2)]
    list(generate(Backbone(model), replies, ()))
    assert replies[0].ids != replies[1].ids


@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.9, 0.99])
@pytest.mark.parametrize("spread", [0.1, 3, 30])
def test_top_p_on_the_candidates_keeps_what_it_keeps_of_the_whole_vocabulary(spread, top_p):
    scores = spread * torch.randn(1, 5000, generator=torch.Generator().manual_seed(0))
    assert _nucleus(None, scores, top_p).equal(TopPLogitsWarper(top_p)(None, scores))


def test_decoding_is_greedy_unless_an_option_of_sampling_is_given():
    greedy = [{}, {"seed": 1}, {"temperature": 0, "top_p": 0.9}, {"temperature": 1e-40}]
    assert all(Sampling(**options).is_greedy for options in greedy)
    assert not any(Sampling(**options).is_greedy for options in ({"temperature": 0.1}, {"top_p": 1}, {"top_k": 5}))


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("temperature", [-1, math.nan, math.inf, "hot"]),
        ("top_p", [0, 1.5, math.nan]),
        ("top_k", [0, 2.5]),
        ("repetition_penalty", [0, math.inf]),
        ("seed", [-1, 2**64, 0.5]),
    ],
)
def test_an_impossible_option_is_refused_with_what_to_give(option, values):
    for value in values:
        with pytest.raises(UserError, match=f"{option.replace('_', '.')} is .* Give a"):
            Sampling(**{option: value})
