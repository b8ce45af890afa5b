"""Describes which of a file's columns make an example, and in what part."""

import re
from dataclasses import dataclass
from functools import cached_property

from trickletune.engine.data.names import normalised_name
from trickletune.engine.data.quiz import Quiz
from trickletune.engine.data.verdicts import Verdicts

PLACEHOLDER = re.compile(r"""\{([^{}"\n]*[^{}"\s][^{}"\n]*)\}""")
"""A column's name in braces, within a question's template. JSON, whose braces hold quotation marks, is not one."""


def placeholders(template: str) -> list[str]:
    return PLACEHOLDER.findall(template)


@dataclass(frozen=True)
class ColumnMapping:
    """The columns of an example, by their normalised names: a prompt and a response, or a single column.

    For an objective that writes its own replies, the prompt may stand alone.
    """

    prompt: str | None = None
    response: str | None = None
    whole: str | None = None
    """A column that holds a whole text or a whole conversation."""
    contexts: tuple[str, ...] = ()
    """Columns whose text is added below the prompt, as Alpaca's `input` is."""
    template: str | None = None
    """The user's own wording of the prompt, in place of `prompt` and `contexts`."""
    rejected: str | None = None
    """The column of rejected replies, if the user named it. Otherwise each row's own is found by its name."""
    quiz: Quiz | None = None
    verdicts: Verdicts | None = None
    spelled: frozenset[str] = frozenset()
    """The columns whose texts are lists or objects, written out."""

    @cached_property
    def required(self) -> list[str]:
        """The columns without which a row has no example."""
        return [name for name in (self.prompt, self.response, self.whole) if name]

    @cached_property
    def columns(self) -> list[str]:
        """Every column that has a part in the mapping."""
        in_template = map(normalised_name, placeholders(self.template or ""))
        judging = [self.verdicts.column] if self.verdicts else []
        return [*self.required, *self.contexts, *in_template, *(self.quiz.columns if self.quiz else ()), *judging]
