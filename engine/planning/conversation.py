"""Plans the KV cache of a chat, whose length nobody knows beforehand.

A row's capacity is a power of two, or else the model's whole context. Growing it means opening the model anew, so a
chat starts with room for many turns, wherever that takes little of the budget from the weights.
"""

from trickletune.engine.planning.planner import Planner

_ROOMY_TOKENS = 2048
_FEWEST_TOKENS = 64
_SHARE_FOR_SPARE_ROOM = 0.25  # of the budget, which the cache may take before the chat needs it


def for_conversations(planner: Planner, count: int, capacity: int) -> Planner:
    """Return a planner for conversations of up to so many tokens, half of which are taken to be replies."""
    prompt_tokens = capacity // 2
    return planner.for_prompts([[number] * prompt_tokens for number in range(count)], capacity - prompt_tokens)


def conversation_capacity(planner: Planner, count: int, needed: int) -> int:
    """Return the capacity for conversations of `needed` tokens. It is less if the context or the budget demands."""
    capacity = _power_of_two_from(max(needed, _ROOMY_TOKENS))
    while capacity > _FEWEST_TOKENS:
        plan = for_conversations(planner, count, min(capacity, planner.shape.context)).plan()
        is_needed = capacity // 2 < needed
        if plan.fits and (is_needed or plan.parts["cache"] <= _SHARE_FOR_SPARE_ROOM * plan.budget_gib):
            break
        capacity = _power_of_two_from(min(capacity, planner.shape.context)) // 2
    return min(capacity, planner.shape.context)


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()
