"""Data that a program holds in memory, progress, callbacks, and opening a run again."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
from trickletune.engine.runs.folder import Run

from tests.support.data import exchange, read
from trickletune import Settings, TrainingJob, UserError, open_run

ROWS = [{"question": "007", "answer": "None"}, {"question": "Why?", "answer": "7"}]
EXAMPLES = [exchange(*row.values()) for row in ROWS]


@pytest.mark.parametrize("make", [list, tuple, pd.DataFrame, datasets.Dataset.from_list])
def test_rows_in_memory_read_like_a_file_and_are_stored_once(make):
    first, again = (Settings(model="m", data=make(ROWS)) for _ in range(2))
    assert read(first.data)[0] == EXAMPLES
    assert first == again == Settings.from_json(first.to_json())
    assert Settings(model="m", sources=[{"path": make(ROWS), "held_out": True}]).sources[0].path == first.data


def test_a_frames_gaps_stay_empty_and_its_whole_numbers_whole():
    frame = pd.DataFrame({"question": ["Six?", "None?"], "answer": [6, np.nan]}, index=[5, 9])
    examples, report = read(Settings(model="m", data=frame).data)
    assert (examples, report.count("skipped")) == ([exchange("Six?", "6")], 1)


def test_a_data_sets_selection_and_its_class_names_are_kept():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["sad", "glad"]))
    table = datasets.Dataset.from_dict({"text": ["Oh", "Yay", "Hm"], "label": [0, 1, 0]}, features).select([1, 0])
    assert read(Settings(model="m", data=table).data)[0] == [exchange("Yay", "glad"), exchange("Oh", "sad")]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), r"data\['train'\]"),
        (lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(), "list of its rows"),
        (lambda: [1, 2], "Give dictionaries"),
        (lambda: ["a.jsonl", "more/b.csv"], "list of file names"),
    ],
)
def test_what_is_not_a_table_is_refused_with_a_remedy(make, message):
    with pytest.raises(UserError, match=message):
        Settings(model="m", data=make())


def test_an_id_is_on_the_hub_unless_it_could_be_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    names = ("owner/set", "owner/set-v0.1", "mine/set", "owner/set.jsonl", "set", "./owner/set")
    assert [bool(Settings(model="m", data=name).all_sources[0].hub) for name in names] == [True] * 2 + [False] * 4
    run = Run.create(Settings(model=str(tmp_path / "mine"), data="owner/set", prompt_column="q"))
    (tmp_path / "owner").mkdir()
    assert [(source.hub, source.prompt_column) for source in run.settings.all_sources] == [("owner/set", "q")]


def test_a_callback_sees_each_event_once_and_its_error_stops_the_run_and_keeps_it(chat_model, tmp_path, gate, capsys):
    seen = []

    def until_the_second_update(event):
        seen.append(event)
        if event["kind"] == "step" and event["step"] == 2:
            raise ZeroDivisionError

    gate.close_after_update(2)
    settings = Settings(model=str(chat_model), data=ROWS, out=tmp_path / "run", steps=5, device="cpu")
    with pytest.raises(ZeroDivisionError):
        TrainingJob(settings).train(until_the_second_update, progress=False)
    run = open_run(str(tmp_path / "run"))
    assert (seen[-1], run.events[-1]["kind"], bool(run.adapter)) == (run.events[len(seen) - 1], "stopped", True)
    assert not capsys.readouterr().err

    gate.open()
    stopped_at, later = run.last_saved_step, []
    TrainingJob.resume(run.folder, callback=later.append)
    assert [event["step"] for event in later if event["kind"] == "step"] == list(range(stopped_at + 1, 6))
    assert "5/5" in capsys.readouterr().err
    assert run.chat("Why?", max_new_tokens=3) != ""
    with pytest.raises(UserError, match="is not a run"):
        open_run(tmp_path)


def test_targets_may_name_layers_and_a_wrong_name_is_refused_by_the_plan(chat_model, tmp_path):
    chosen = {"model": str(chat_model), "data": ROWS, "steps": 1, "device": "cpu", "dtype": "fp32"}
    with pytest.raises(UserError, match=r"qproj, which cannot get an adapter.*q_proj"):
        TrainingJob(Settings(**chosen, targets="qproj, v_proj")).plan()
    run = TrainingJob(Settings(**chosen, targets=["v_proj", "down_proj"], out=tmp_path / "run")).train(progress=False)
    config = json.loads((run.adapter / "adapter_config.json").read_text(encoding="utf-8"))
    assert sorted(config["target_modules"]) == ["down_proj", "v_proj"]
    assert run.settings.targets == "down_proj,v_proj"
