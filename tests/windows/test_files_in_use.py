"""Under Windows' rules, a file that another program has open leaves things whole, and a deep folder is refused."""

import os
import shutil

import pytest
from trickletune.engine import files
from trickletune.engine.data import prepare
from trickletune.engine.errors import UserError
from trickletune.engine.export.destination import atomic_export
from trickletune.engine.places import exports_folder
from trickletune.engine.projects.storage import stored_things
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.resuming import rewind
from trickletune.engine.runs.storage import CARD_MARK
from trickletune.engine.settings import CHECKPOINTS_KEPT, Settings
from trickletune.engine.training.block_store import _put_in_place
from trickletune.engine.training.checkpoints import State

from tests.support.damage import contents


def save(run, step):
    def write_tensors(folder):
        for name in ("adapter_model.safetensors", "optimizer.safetensors"):
            (folder / name).write_text(f"{name} {step}")

    run.checkpoints.save(State(step=step), write_tensors, keep_every=None)


def test_a_checkpoint_that_is_being_read_stays_whole_and_is_pruned_later(windows_rules):
    run, last = Run.create(Settings(model="a/b")), CHECKPOINTS_KEPT + 2
    save(run, 1)
    with (run.checkpoints.folder(1) / "adapter_model.safetensors").open():
        for step in range(2, last):
            save(run, step)
    assert run.checkpoints.read(1) == State(step=1)
    save(run, last)
    assert run.checkpoints.steps() == list(range(3, last + 1))


def test_a_run_with_a_file_in_use_is_not_deleted_in_part(windows_rules, monkeypatch):
    monkeypatch.setattr(files, "_RENAME_TRIES", 0)
    run = Run.create(Settings(model="a/b"))
    save(run, 1)
    run.checkpoints.publish(1)
    before = contents(run.folder)
    with (run.folder / "run.json").open(), pytest.raises(UserError, match=r"run\.json is open.*nothing was deleted"):
        run.delete()
    assert contents(run.folder) == before
    assert not list(run.folder.glob(".*"))
    run.delete()
    assert not run.folder.exists()


def test_cached_tokens_that_are_being_read_stay_whole_and_go_later(windows_rules, monkeypatch, chat_model, questions):
    def prepared(limit):
        settings = Settings(model=str(chat_model), data=str(questions))
        return prepare.prepare(prepare.Ingredients(settings, chat_model, prepare.Limits(limit, limit)))[0].folder

    oldest = prepared(64)
    before = contents(oldest)
    monkeypatch.setattr(prepare, "run_with_progress", lambda _, task, into, __: fill(into))
    template = shutil.copytree(oldest, oldest.parent.parent / "template")

    def fill(folder):
        shutil.copytree(template, folder, dirs_exist_ok=True)

    os.utime(oldest, (0, 0))
    with (oldest / "tokens.arrow").open():
        for limit in range(65, 65 + prepare._CACHES_KEPT):
            newest = prepared(limit)
    assert contents(oldest) == before
    assert prepared(limit) == newest
    assert not oldest.exists()


def test_an_export_that_another_program_has_open_is_not_deleted_in_part(windows_rules):
    (export := exports_folder() / "tuned").mkdir(parents=True)
    (export / "tuned.gguf").write_text("weights")
    for name in ("README.md", "Modelfile"):
        (export / name).write_text(CARD_MARK)
    [thing] = (thing for thing in stored_things() if thing.folder == export)
    before = contents(export)
    with (export / "tuned.gguf").open(), pytest.raises(UserError, match="is open in a program"):
        thing.delete()
    assert contents(export) == before
    thing.delete()
    assert not list(exports_folder().iterdir())


def test_the_elevator_meets_its_own_block_file_while_that_is_in_use(windows_rules, tmp_path):
    earlier, again = (tmp_path / f"block-0000-step-00000003.{suffix}" for suffix in ("safetensors", "draft"))
    for path in (earlier, again):
        path.write_text("equal weights")
    with earlier.open():
        assert _put_in_place(again, files.file_digest(again)) == earlier
    assert not again.exists()


def test_a_runs_name_is_shortened_to_fit_a_deep_app_folder(windows_rules):
    os.environ["TRICKLETUNE_HOME"] = str(windows_rules.folder_of_length(150))
    run = Run.create(Settings(model="someone/" + "long-name-" * 7 + "8b"))
    assert "long-name" in run.folder.name
    with run.checkpoints.holding():
        save(run, 1)
    assert run.checkpoints.read(1)


def test_a_folder_that_is_too_deep_is_refused_before_any_work(windows_rules, tmp_path, chat_model, questions):
    deep = windows_rules.folder_of_length(200)
    with pytest.raises(UserError, match=r"too long, by 15: this system allows 259 .* shorter path"):
        Run.create(Settings(model="a/b", out=str(deep / "run")))
    with pytest.raises(UserError, match="too long"), atomic_export(deep / "export", is_file=False):
        pass

    moved = Run.create(Settings(model="a/b")).folder.rename(deep / "run")
    with pytest.raises(UserError, match=r"The run is safe\. Move its folder"):
        rewind(Run(moved))
    shutil.rmtree(moved)

    os.environ["TRICKLETUNE_HOME"] = str(deep)
    settings = Settings(model=str(chat_model), data=str(questions))
    with pytest.raises(UserError, match=r"too long.*Storage"):
        Run.create(settings)
    with pytest.raises(UserError, match=r"too long.*Storage"):
        prepare.prepare(prepare.Ingredients(settings, chat_model, prepare.Limits(64, 64)))
    assert not list(deep.iterdir())
