"""Lets a worker call reward functions that stay in the Python program which started it.

So a function may be a lambda, a closure or part of a notebook, and no code is ever stored with a run or read from one.
The two talk over a Unix socket or a named pipe, whose address and key the worker finds in its environment. This module
needs no torch.
"""

import asyncio
import inspect
import json
import math
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from typing import Any

from trickletune.engine.errors import UserError
from trickletune.engine.objective_traits import PYTHON_REWARD
from trickletune.engine.settings import Settings

RewardFunction = Callable[..., Any]
"""As in TRL, it takes `prompts`, `completions`, `completion_ids` and each column as keywords, and returns a list."""

_VARIABLE = "TRICKLETUNE_REWARD_FUNCTIONS"
_HOW_TO_GIVE_THEM = "Give them in Python, as reward_funcs=[...] of TrainingJob or of TrainingJob.resume."


def recorded_names(functions: Sequence[RewardFunction]) -> list[str]:
    """Return the names under which a run's `reward` setting lists these functions."""
    if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
        raise UserError("reward_funcs must be a list of functions. Name built-in rewards in the setting reward.")
    return list(dict.fromkeys(PYTHON_REWARD + _name_of(function) for function in functions))


def _name_of(function: RewardFunction) -> str:
    function = getattr(function, "func", function)  # a partial has no name of its own
    return str(getattr(function, "__name__", type(function).__name__)).replace(",", " ").strip()


def require_functions(settings: Settings, functions: Sequence[RewardFunction] = ()) -> None:
    """Refuse to train unless these are the functions that the settings name."""
    named = [
        name for name in settings.rewards if name.startswith(PYTHON_REWARD) and settings.objective_traits.generates
    ]
    if set(named) != set(recorded_names(functions)):
        listed = ", ".join(name.removeprefix(PYTHON_REWARD) for name in named)
        has = f"these reward functions: {listed}. {_HOW_TO_GIVE_THEM}" if named else "no reward functions. Give none."
        raise UserError(f"This run has {has}")


def call_reward_functions(
    texts: list[str], ids: list[list[int]], rows: list[dict[str, Any]]
) -> list[list[float | None]]:
    """In a worker, return each function's reward for each reply."""
    try:
        address, key = json.loads(os.environ[_VARIABLE])
        with Client(address, authkey=bytes.fromhex(key)) as connection:
            connection.send_bytes(json.dumps([texts, ids, rows]).encode())
            answer: list[list[float | None]] | str = json.loads(connection.recv_bytes())
    except (KeyError, OSError, EOFError):
        raise UserError(f"The program with this run's reward functions is not running. {_HOW_TO_GIVE_THEM}") from None
    if isinstance(answer, str):
        raise UserError(answer)
    return answer


class RewardServer:
    """Calls reward functions for a worker, on a thread of its own."""

    def __init__(self, functions: Sequence[RewardFunction], progress: Callable[[], object]) -> None:
        """`progress` gives what the functions get as TRL's `trainer_state`."""
        self._functions, self._progress = functions, progress
        self.error: BaseException | None = None
        """What a function has raised, if one has."""

    @contextmanager
    def serving(self) -> Iterator[dict[str, str]]:
        """Yield what a worker needs in its environment in order to reach the functions."""
        if not self._functions:
            yield {}
            return
        key, is_over = secrets.token_bytes(32), threading.Event()
        with Listener(backlog=64, authkey=key) as listener:
            threading.Thread(target=self._serve, args=(listener, is_over), daemon=True).start()
            try:
                yield {_VARIABLE: json.dumps([listener.address, key.hex()])}
            finally:
                is_over.set()
                # This wakes the thread. It has no key, since the thread may be busy and unable to ask for one.
                Client(listener.address).close()

    def _serve(self, listener: Listener, is_over: threading.Event) -> None:
        while not is_over.is_set():
            with suppress(OSError, EOFError, AuthenticationError), listener.accept() as connection:
                connection.send_bytes(json.dumps(self._answer(*json.loads(connection.recv_bytes()))).encode())

    def _answer(
        self, texts: list[str], ids: list[list[int]], rows: list[dict[str, Any]]
    ) -> list[list[float | None]] | str:
        """Return the rewards, or a message for the user."""
        keywords, rewards = _keywords(texts, ids, rows, self._progress()), []
        for function in self._functions:
            try:
                rewards.append(_checked(function(**keywords), len(texts)))
            except BaseException as error:  # even sys.exit() must not leave the worker waiting
                self.error = error
                return (
                    f"The reward function {_name_of(function)} failed ({type(error).__name__}: {error}). What the run "
                    "has learned is saved. Mend the function, and resume the run."
                )
        return rewards


def _keywords(
    texts: list[str], ids: list[list[int]], rows: Sequence[Mapping[str, Any]], state: object
) -> dict[str, Any]:
    """Return TRL's arguments. A completion is a list of one message if its prompt is a list of messages."""
    columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
    prompts = columns.pop("prompt")
    completions = [
        text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
        for prompt, text in zip(prompts, texts, strict=True)
    ]
    return columns | {"prompts": prompts, "completions": completions, "completion_ids": ids, "trainer_state": state}


def _checked(result: Any, count: int) -> list[float | None]:
    values = list(asyncio.run(result) if inspect.iscoroutine(result) else result)
    if len(values) != count:
        raise ValueError(f"it returned {len(values)} rewards for {count} completions")
    rewards = [None if value is None or math.isnan(value) else float(value) for value in values]
    if any(reward is not None and math.isinf(reward) for reward in rewards):
        raise ValueError("it returned an infinite reward")
    return rewards
