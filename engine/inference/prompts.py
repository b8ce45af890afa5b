"""Writes prompts exactly as a run's training wrote them. Chat and export both take theirs from here."""

from pathlib import Path

from trickletune.engine.data.adapting import Tools
from trickletune.engine.data.chat_format import CannotFormat, choose_format
from trickletune.engine.data.encoder import load_encoder
from trickletune.engine.data.examples import Message
from trickletune.engine.data.store import TOKENIZER_FOLDER
from trickletune.engine.data.summary import Summary
from trickletune.engine.errors import UserError
from trickletune.engine.runs.folder import Run
from trickletune.engine.weights.source import open_source


class Prompter:
    """Turns a conversation into the tokens that the run's model expects before its reply."""

    def __init__(self, run: Run, model: Path) -> None:
        """Load the tokenizer of the model at this path, which imports torch."""
        summary, settings = Summary.open(run.data_folder), run.settings
        adapters_own = run.data_folder / TOKENIZER_FOLDER
        self.tokenizer_folder = adapters_own if adapters_own.is_dir() else open_source(model).small_files
        self.format = choose_format(load_encoder(self.tokenizer_folder), settings.model, summary.chat_format)
        self.continues = self.format.name == "plain" and not summary.has_conversations
        """True if the model has only ever continued text, so that it gets the last message with no chat format."""
        shared = summary.shared or {}
        self.system, self.tools = summary.system_prompt(settings), shared.get("tools")
        self.thinking = bool(shared.get("thinking"))
        self.was_reshaped = bool(summary.report.count("adjusted") or self.system or self.tools)
        """True if training may have changed conversations to suit the chat format, as by writing tools out as text."""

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


class TokenizerPrompter(Prompter):
    """Prompts a model that was trained outside a run: by its tokenizer's template or, without one, as plain text."""

    def __init__(self, tokenizer_folder: Path, model_name: str) -> None:
        self.tokenizer_folder, encoder = tokenizer_folder, load_encoder(tokenizer_folder)
        self.continues = not encoder.tokenizer.chat_template
        self.format = choose_format(encoder, model_name, "plain" if self.continues else "template")
        self.system, self.tools, self.thinking, self.was_reshaped = None, None, False, False
