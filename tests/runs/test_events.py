"""Writing, reading and rewriting a run's log."""

import json
import math
from unittest import mock

import pytest
from trickletune.engine import events
from trickletune.engine.runs.event_log import EventLog, EventReader
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.engine.workers.launch import follow, start_worker

from tests.support.release import STORED


def test_a_half_written_line_waits_and_nan_becomes_null(tmp_path):
    log, reader = EventLog(tmp_path / "events"), EventReader(tmp_path / "events")
    assert reader.read() == []
    log.append(events.Evaluated(step=1, loss=math.nan, perplexity=math.inf, seconds=2))
    with log.path.open("a") as file:
        file.write('{"kind": "pau')
    assert reader.read() == [events.Evaluated(step=1, loss=None, perplexity=None, seconds=2)]
    with log.path.open("a") as file:
        file.write('sed"}\n')
    assert (reader.read(), reader.read()) == ([events.RunPaused()], [])


def test_an_event_after_a_line_that_was_cut_short_is_still_read(tmp_path):
    log = EventLog(tmp_path / "events")
    log.path.write_text('{"kind": "st')
    log.append(events.RunFailed(message="The disk is full.", expected=True))
    assert [ending.message for ending in log.of(events.Ending)] == ["The disk is full."]


def test_what_cannot_be_interpreted_is_skipped_by_readers_and_kept_by_a_rewrite(tmp_path):
    strange = [{"kind": "from a later version", "step": 9}, {"kind": "step", "step": "many"}]
    note = {"kind": "note", "message": "Hello", "time": 1.5, "added later": [1]}
    log = EventLog(tmp_path / "events")
    lines = [*map(json.dumps, [*strange, note, {"kind": "paused"}, None, [1], {"kind": []}]), '{"kind": "st', "\0\0"]
    log.path.write_text("\n".join(lines) + "\n")
    assert log.read() == [events.Note(message="Hello"), events.RunPaused()]
    log.remove(lambda event: isinstance(event, events.Ending))
    assert log.records() == [*strange, note]


def test_finding_a_rare_event_does_not_parse_every_update(tmp_path):
    log, saved = EventLog(tmp_path / "events"), events.Saved(step=3, seconds=1)
    log.path.write_text('{"kind": "step", "step": 1}\n' * 1000)
    for event in (events.Note(message="saved"), saved):
        log.append(event)
    with mock.patch("json.loads", wraps=json.loads) as parse:
        assert log.of(events.Saved) == [saved]
    assert parse.call_count == 2


@pytest.mark.parametrize("path", sorted(STORED.rglob("events.jsonl")), ids=lambda path: path.parent.name)
def test_every_event_of_the_release_is_read_and_written_back_with_every_field(tmp_path, path):
    released, copy = EventLog(path), EventLog(tmp_path / "events")
    for event in released.read():
        copy.append(event)
    for stored, written in zip(map(json.loads, path.read_text().splitlines()), copy.records(), strict=True):
        assert {name: written[name] for name in stored} == stored  # fields added since have their defaults


def test_every_kind_that_is_logged_can_be_read():
    classes = {kind for kind in vars(events).values() if isinstance(kind, type) and "kind" in vars(kind)}
    assert classes - set(events.STORED_KINDS.values()) == {events.BlockEntered, events.RepliesCompared}


def test_a_killed_worker_is_reported(chat_model, questions, gate):
    gate.close_before_torch()
    run = Run.create(Settings(model=chat_model, data=questions))
    worker = start_worker(run)
    followed = follow(run, worker)
    next(followed)
    worker.kill()
    *_, ending = followed
    assert isinstance(ending, events.RunFailed)
    assert "was interrupted" in ending.message
