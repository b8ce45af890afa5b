"""Keeps the sources' shares such that they can be saved, and such that each means what it says.

A share is a source's part of the examples that a run sees. Sources without one divide the rest by their sizes, so some
must be left for them. If every source has one, they add up to 100%. Test files and corrections take no part.
"""

from dataclasses import replace

from trickletune.engine.errors import UserError
from trickletune.engine.settings import Source

_SMALLEST = 0.001
_MOST_TO_GIVE = 1 - _SMALLEST


def percentage(share: float | None) -> str:
    """Return a share as its box shows it."""
    return f"{round(share * 100, 1):g}" if share else ""


def takes_a_share(source: Source, sources: list[Source]) -> bool:
    """Return whether a source is one of several that are learned."""
    return source.is_mixed_by_share and sum(each.is_mixed_by_share for each in sources) > 1


def settled(sources: list[Source]) -> list[Source]:
    """Return the sources with valid shares, in the same proportions as before."""
    sources = [each if takes_a_share(each, sources) else replace(each, share=None) for each in sources]
    shares = [source.share for source in sources if source.is_mixed_by_share]
    given = [share for share in shares if share]
    if len(given) < len(shares) and sum(given) <= _MOST_TO_GIVE:
        return sources
    return _scaled(sources, len(given) / len(shares)) if given else sources


def with_typed_share(sources: list[Source], index: int, typed: str) -> list[Source]:
    """Give one source the typed percentage. If all the shares were already set, the others make way for it."""
    source, others = sources[index], [*sources[:index], *sources[index + 1 :]]
    try:
        changed = replace(source, share=float(typed.strip(" %").replace(",", ".")) / 100 if typed.strip() else None)
    except (ValueError, UserError):
        raise UserError(f"A share is a number from 0.1 to 99.9, not {typed!r}. Leave it empty to go by size.") from None
    if changed.share:
        all_others_have_one = all(other.share for other in others if other.is_mixed_by_share)
        taken = 0 if all_others_have_one else sum(other.share or 0 for other in others)
        if round(changed.share + taken, 6) > _MOST_TO_GIVE:
            raise UserError(
                f"A share of {percentage(changed.share)}% would leave nothing for the other data, so it is not set. "
                f"Type a number below {percentage(1 - taken)}, or leave it empty to go by size."
            )
        if source.share and all_others_have_one:
            others = _scaled(others, 1 - changed.share)
    return [*others[:index], changed, *others[index:]]


def shares_text(sources: list[Source]) -> str:
    """Return a sentence that gives every source's share."""
    learned = [source for source in sources if source.is_mixed_by_share]
    parts = [f"{each.name} {percentage(each.share)}%" if each.share else f"{each.name} by size" for each in learned]
    return f"The shares are now: {', '.join(parts)}."


def _scaled(sources: list[Source], total: float) -> list[Source]:
    """Scale the shares that are set, so that they add up to `total`."""
    factor = total / sum(source.share or 0 for source in sources)
    if abs(factor - 1) < _SMALLEST / 10:
        return sources
    return [
        replace(source, share=max(_SMALLEST, round(source.share * factor, 6))) if source.share else source
        for source in sources
    ]
