"""Scoring a run and answering a file on Windows' own Python and torch, under Wine."""

import json

import pytest

from tests.support.commands import EXACT
from tests.support.slow_tier import ENGINE, EXPORT
from tests.support.sorting import read_csv

pytestmark = [
    pytest.mark.slow(inputs=(*ENGINE, "tests/windows/conftest.py", "scripts/installed_layout.py"), ignores=EXPORT),
    pytest.mark.xdist_group("wine"),
]


def test_a_file_gets_the_answers_that_the_scorecard_shows(windows, model, data):
    run, out = windows.documents / "à noter", windows.documents / "réponses.csv"
    windows.trickletune("train", "--model", model, "--data", data, "--out", run, "--steps", 40, "--lr", 0.01, *EXACT)
    card = json.loads(windows.trickletune("score", run, "--json").stdout)
    assert {row["tuned"] for row in card["rows"]} == {"the sea"}
    windows.trickletune("apply", run, "--data", data, "--out", out)
    assert [row["answer_2"] for row in read_csv(out)] == ["the sea"] * 20
