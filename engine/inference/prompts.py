"""Writes prompts exactly as a run's training wrote them. Chat and export both take theirs from here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trickletune.engine.data.adapting import Tools
from trickletune.engine.data.chat_format import CannotFormat, ChatFormat, choose_format
from trickletune.engine.data.encoder import load_encoder
from trickletune.engine.data.examples import Message
from trickletune.engine.data.store import TOKENIZER_FOLDER
from trickletune.engine.data.summary import Summary
from trickletune.engine.errors import UserError
from trickletune.engine.runs.folder import Run
from trickletune.engine.weights.source import open_source


@dataclass
class Prompter:
    """Turns a conversation into the tokens that a model expects before its reply. Making one imports torch."""

    tokenizer_folder: Path
    format: ChatFormat
    continues: bool
    """True if the model has only ever continued text, so that it gets the last message with no chat format."""
    system: str | None = None
    tools: Tools | None = None
    thinking: bool = False
    was_reshaped: bool = False
    """True if training may have changed conversations to suit the chat format, as by writing tools out as text."""

    @classmethod
    def of_run(cls, run: Run, model: Path) -> Self:
        """Prompt as the run's training did, with the tokenizer of the model at this path."""
        summary, settings = Summary.open(run.data_folder), run.settings
        adapters_own = run.data_folder / TOKENIZER_FOLDER
        folder = adapters_own if adapters_own.is_dir() else open_source(model).small_files
        chat_format, shared = (
            choose_format(load_encoder(folder), settings.model, summary.chat_format),
            summary.shared or {},
        )
        system, tools = summary.system_prompt(settings), shared.get("tools")
        return cls(
            folder,
            chat_format,
            continues=chat_format.name == "plain" and not summary.has_conversations,
            system=system,
            tools=tools,
            thinking=bool(shared.get("thinking")),
            was_reshaped=bool(summary.report.count("adjusted") or system or tools),
        )

    @classmethod
    def of_tokenizer(cls, folder: Path, model_name: str) -> Self:
        """Prompt a model that no run has trained: by its tokenizer's template or, without one, as plain text."""
        encoder = load_encoder(folder)
        continues = not encoder.tokenizer.chat_template
        return cls(folder, choose_format(encoder, model_name, "plain" if continues else "template"), continues)

    def ids(self, messages: list[Message], system: str | None = None, tools: Tools | None = None) -> list[int]:
        """Return the prompt's tokens. It has the run's system prompt and tools, unless others are given."""
        if not messages[-1]["content"].strip():
            raise UserError("The prompt is empty. Give something to reply to.")
        system = self.system if system is None else system
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        try:
            chat = self.format.adapt(messages, tools or self.tools)
            if self.continues:
                return self.format.encoder.start_ids + self.format.encoder.encode(chat.messages[-1]["content"])
            return self.format.prompt_ids(chat.messages, chat.tools, self.thinking)
        except CannotFormat as error:
            raise UserError(f"The model's chat template refuses this prompt ({error}). Reword it.") from error

    def reply_ids(self, text: str) -> list[int]:
        """Return the tokens in which training would teach a reply without reasoning, with its stop token."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}]
        *history, reply = self.format.adapt(turns).messages
        return self.format.exchange_ids(history, reply, None)[1]
