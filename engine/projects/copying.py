"""Copies a project's goal and choices, so that a variation can be tried without disturbing it."""

from trickletune.engine.projects.labels import LONGEST_NAME
from trickletune.engine.projects.project import Project, projects_locked
from trickletune.engine.projects.registry import create_project, suggested_name

_SUFFIX = ", copy"


def copy_project(project: Project, name: str | None = None) -> Project:
    """Make a project with the same goal and choices, and no runs. Both name the same data files."""
    with projects_locked():
        project.require_intact()
        if name is None:
            name = suggested_name(project.name[: LONGEST_NAME - len(_SUFFIX)] + _SUFFIX)
        return create_project(name, project.goal, project.settings)
