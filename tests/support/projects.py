"""Projects, runs and added data that are made by hand, for tests that need no training."""

from trickletune.engine.events import RunStopped
from trickletune.engine.projects.added_data import new_entry
from trickletune.engine.projects.labels import label_of
from trickletune.engine.projects.registry import create_project
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings

MODEL = "org/tiny"


def added_file(name="boats.csv", text="question,answer\nWhere?,At sea\n"):
    """Keep a file as the page does when it is dropped there."""
    (entry := new_entry()).mkdir(parents=True)
    (entry / name).write_text(text, encoding="utf-8")
    return entry / name


def project_with(name, *sources, **settings):
    return create_project(name, settings=Settings(**{"model": MODEL, "sources": sources} | settings))


def ended_run(project, name=None, **settings):
    """Add a stopped run to a project. Its `model` folder holds a config, so that another run can name it."""
    run = Run.create(Settings.from_json(project.choices_with(settings)))
    project.adopt(run, name)
    run.event_log.append(RunStopped())
    (run.folder / "model").mkdir()
    (run.folder / "model" / "config.json").write_text("{}")
    return run


def run_names(project):
    return [label_of(run).name for run in project.runs]


def files_below(folder):
    """Return the content and the time of change of each file below a folder, apart from locks."""
    files = (path for path in folder.rglob("*") if path.is_file())
    kept = (path for path in files if path.suffix != ".lock" and path.parent.name != "locks")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in kept}
