"""Shows in a terminal how far a model has come with a batch of prompts."""

from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm
from trickletune.engine.console import interrupted_by_signals, say
from trickletune.engine.inference.progress import OnWorking, Working
from trickletune.engine.units import duration_text


@contextmanager
def showing_progress() -> Iterator[OnWorking]:
    """Yield a callback that names each stage on stderr and, in a terminal, draws a bar."""
    said: set[str] = set()
    shape = "{percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with interrupted_by_signals(), tqdm(total=1, bar_format=shape, leave=False, disable=None) as bar:

        def show(working: Working) -> None:
            if working.doing not in said:
                said.add(working.doing)
                say(f"{working.doing}...")
            left = f"about {duration_text(working.seconds_left)} left" if working.seconds_left else ""
            bar.set_postfix_str(left, refresh=False)
            bar.update(min(1, working.share) - bar.n)

        yield show
