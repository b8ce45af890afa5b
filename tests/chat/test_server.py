"""The chat server as its users meet it: from Python and from a terminal, and beside other work."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from trickletune.engine.api.job import TrainedRun
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.ownership import borrowed_device, exclusive_device
from trickletune.engine.inference.turns import ChatOptions
from trickletune.engine.workers.chat_client import ChatClient

from tests.support.commands import COMMAND, EXACT, trickletune
from tests.support.slow_tier import ENGINE, EXPORT, READERS
from tests.support.sorting import notes, write_csv
from tests.support.waiting import PATIENCE_S, has_ended, wait_until

pytestmark = pytest.mark.slow(inputs=(*ENGINE, "tests/chat/conftest.py"), ignores=READERS + EXPORT)

QUESTION = [{"role": "user", "content": "What is 3?"}]
ENDLESS = {"base": True, "max_new_tokens": 50_000}


def servers():
    """Return the live tasks of this process, leaving out any that ends while it is looked at."""
    children = (each for each in psutil.process_iter(["ppid", "cmdline"]) if each.info["ppid"] == os.getpid())
    return [each for each in children if "import serve;" in " ".join(each.info["cmdline"] or ())]


def test_a_conversation_keeps_one_process_and_answers_as_a_single_prompt_does(talker):
    run, options = TrainedRun(talker(lr=2e-4).folder), {"system": "Be brief.", "strength": 0.7, "max_new_tokens": 20}
    single = run.chat("What is 3?", **options)
    for without in ({"system": None}, {"strength": 1}):
        assert single != run.chat("What is 3?", **options | without)
    with run.conversation(**options) as conversation:
        pieces = list(conversation.stream("What is 3?"))
        [server] = servers()
        assert len(pieces) > 1
        assert "".join(pieces) == single
        with pytest.raises(UserError, match="Shorten it"):
            conversation.send("why " * 2000)
        conversation.send("What is 4?")
        retried = conversation.retry()
        assert [each["content"] for each in conversation.messages] == ["What is 3?", single, "What is 4?", retried]
        assert servers() == [server]
    assert has_ended(server)


def test_leaving_a_stream_stops_the_reply_and_keeps_what_has_come(talker):
    with TrainedRun(talker(context=100_000).folder).conversation(**ENDLESS) as conversation:
        first = next(conversation.stream("Go on"))
        assert conversation.messages[-1] == {"role": "assistant", "content": first}
        with borrowed_device("cpu"):  # which would wait for a chat that is still replying
            wait_until(lambda: not servers(), "the server to end")


def test_a_run_takes_the_device_from_a_reply_and_the_chat_goes_on_afterwards(talker):
    with TrainedRun(talker(context=100_000).folder).conversation(**ENDLESS) as conversation:
        next(stream := conversation.stream("Go on"))
        [server] = servers()
        with exclusive_device("cpu"):
            wait_until(lambda: has_ended(server), "the server to end")
            with pytest.raises(UserError, match="cut short, because other work needs the memory"):
                list(stream)
            with pytest.raises(UserError, match="is using cpu"):
                conversation.send("And now?")
        assert next(conversation.stream("And now?"))
        assert len(conversation.messages) == 4


def test_a_chat_waits_for_background_work_to_give_way(talker):
    client = ChatClient(talker())
    turn = client.ask({"tuned": QUESTION}, ChatOptions())
    with borrowed_device("cpu") as scoring:
        assert "waiting" in (progress.phase for progress in turn)
        wait_until(scoring.is_wanted, "the chat's request")
    assert list(turn)[-1].replies["tuned"].ending == "finished"
    client.close()


def test_two_chats_take_turns(talker):
    def reply(_):
        with TrainedRun(talker().folder).conversation() as conversation:
            return [conversation.send("What is 3?"), conversation.send("What is 4?")]

    talker()
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(reply, range(2), timeout=PATIENCE_S)
    assert first == second


def test_an_idle_server_ends_and_the_next_turn_starts_another(talker):
    client = ChatClient(talker(), idle_s=0)
    *_, first = client.ask({"tuned": QUESTION}, ChatOptions())
    wait_until(lambda: not servers(), "the idle server to end")
    *_, second = client.ask({"tuned": QUESTION}, ChatOptions())
    assert second.replies == first.replies
    client.close()


def test_a_killed_server_is_explained_and_replaced(talker):
    with TrainedRun(talker(context=100_000).folder).conversation(**ENDLESS) as conversation:
        next(stream := conversation.stream("Go on"))
        servers()[0].kill()
        with pytest.raises(UserError, match="ended unexpectedly"):
            list(stream)
        assert next(conversation.stream("Again"))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("lora", {"strength": 3}, "strength"),
        ("full", {"strength": 0.5}, "Only an adapter has a strength"),
        ("lora", {"step": 7}, "update 7 was not kept"),
        ("lora", {"system": 5}, "Give it as text"),
        ("lora", {"memory_gib": -1}, "memory"),
    ],
)
def test_bad_options_are_refused_before_any_process_starts(talker, method, options, message):
    with pytest.raises(UserError, match=message):
        TrainedRun(talker(method=method).folder).conversation(**options)
    assert not servers()


def test_the_command_converses_through_a_pipe(talker):
    run, flags = talker(lr=2e-4).folder, ("--system", "Be brief.", "--strength", 0.7, "--max-new-tokens", 20)
    first = trickletune("chat", run, "--prompt", "What is 3?", *flags).stdout
    with TrainedRun(run).conversation(system="Be brief.", strength=0.7, max_new_tokens=20) as conversation:
        conversation.send("What is 3?")
        second = conversation.send("And é?")
    piped = trickletune("chat", run, *flags, input="\ufeffWhat is 3?\r\n\nAnd é?\n/new\nWhat is 3?\n/quit\nNot read\n")
    assert piped.stdout == f"{first}{second}\n{first}"
    assert piped.stderr == "The replies are from update 40, the run's last.\n"
    assert "Shorten it" in trickletune("chat", run, input="why " * 2000, status=2).stderr


def test_a_classifier_answers_each_message_alone_unless_it_is_told_to_remember(talker, tmp_path):
    data = write_csv(tmp_path / "notes.csv", [("text", "label"), *notes(30)])
    run, flags = tmp_path / "run", ("--max-new-tokens", 20)
    trickletune("train", "--model", talker(lr=2e-4).settings.model, "--data", data, "--out", run, "--steps", 1, *EXACT)
    alone = trickletune("chat", run, *flags, input="What is 3?\n/new\nAnd 4?\n")
    assert "it answers each alone" in alone.stderr
    assert trickletune("chat", run, *flags, input="What is 3?\nAnd 4?\n").stdout == alone.stdout
    assert trickletune("chat", run, *flags, "--remember", input="What is 3?\nAnd 4?\n").stdout != alone.stdout
    assert not TrainedRun(run).conversation().remembers


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_at_a_terminal_neither_ctrl_c_nor_a_refusal_ends_the_chat(talker, tmp_path):
    import pty
    import signal

    keyboard, terminal = pty.openpty()
    command = [*COMMAND, "chat", talker(context=100_000).folder, "--base", "--max-new-tokens", "50000"]
    out, err = tmp_path / "out", tmp_path / "err"
    with (
        out.open("wb") as stdout,
        err.open("wb") as stderr,
        subprocess.Popen(command, stdin=terminal, stdout=stdout, stderr=stderr) as chat,
    ):
        try:
            os.write(keyboard, b"/retry\nGo on\n")
            wait_until(out.read_bytes, "the reply to start")
            told = err.read_text(encoding="utf-8")
            chat.send_signal(signal.SIGINT)
            wait_until(lambda: err.read_text(encoding="utf-8") != told, "the reply to stop")
            os.write(keyboard, b"/quit\n")
            assert chat.wait(PATIENCE_S) == 0
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)
    assert "There is no reply to try again" in told
    assert "Traceback" not in err.read_text(encoding="utf-8")
