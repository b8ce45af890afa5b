"""What is known of a run's data as a whole, once it has been tokenised."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from trickletune.engine.app_files import DamagedFile, read_app_file
from trickletune.engine.data.report import Report
from trickletune.engine.data.store import SUMMARY_FILE, DamagedStore
from trickletune.engine.errors import UserError, explain_os_error
from trickletune.engine.settings import Settings


@dataclass(frozen=True)
class Summary:
    """What is known of the data once it has been tokenised. summary.json stores these fields under these names."""

    report: Report
    limit: int
    """The length limit that was applied: that for conversations if there are any, or else that for text."""
    full_lengths: list[tuple[int, int]]
    """A histogram of the lengths before any shortening, as pairs of a length and its number of examples."""
    chat_format: str = "auto"
    has_conversations: bool = False
    shared: dict[str, Any] | None = None
    """The `system` prompt, the `tools` and the `thinking` that most conversations have. Chat then has them too."""
    markers: list[int] = field(default_factory=list)
    """The ids of the tokenizer's added tokens, such as a chat template's special tokens, that occur in the data."""
    stop_id: int | None = None
    """The token that ends a reply, if a chat template was used."""
    template: str | None = None
    """The Jinja chat template that was used, if it is not the model's own."""

    @classmethod
    def open(cls, folder: Path) -> "Summary":
        """Read and validate the summary in a token store's folder."""
        try:
            summary = read_app_file(folder / SUMMARY_FILE, cls)
        except DamagedFile as damage:
            raise DamagedStore(folder, f"{SUMMARY_FILE} cannot be used ({damage.problem})") from None
        except OSError as error:
            raise UserError(explain_os_error(error)) from error
        if summary is None:
            raise DamagedStore(folder, f"{SUMMARY_FILE} is missing")
        return summary

    def system_prompt(self, settings: Settings) -> str | None:
        """Return the system prompt to chat with: the one that most conversations had, or else the setting."""
        return (self.shared or {}).get("system") or settings.system_prompt

    def conversation_lengths(self) -> NDArray[np.int64]:
        """Return each example's length before any shortening, or nothing for plain text, which no limit shortens."""
        histogram = np.array(self.full_lengths if self.has_conversations else [], np.int64).reshape(-1, 2)
        return np.repeat(histogram[:, 0], histogram[:, 1])

    def suggested_limit(self, context: int) -> int:
        """Return the smallest power of two that holds 99% of the examples whole, within the model's context."""
        left = sum(count for _, count in self.full_lengths) * 0.99
        for length, count in sorted(self.full_lengths):
            left -= count
            if left <= 0:
                return min(context, max(64, 1 << (length - 1).bit_length()))
        return self.limit
