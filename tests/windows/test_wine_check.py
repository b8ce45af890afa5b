"""Check this computer, on Windows' own Python and torch, under Wine."""

import json

import pytest

from tests.support.slow_tier import ENGINE, READERS
from tests.support.wine import USER

pytestmark = [
    pytest.mark.slow(inputs=(*ENGINE, "tests/windows/conftest.py", "scripts/installed_layout.py"), ignores=READERS),
    pytest.mark.xdist_group("wine"),
]


def test_every_check_passes_and_the_report_names_no_user(windows):
    report = json.loads(windows.trickletune("check", "--json", status=None).stdout)
    passed = {check["name"]: check["passed"] for check in report["checks"]}
    del passed["Speed"]  # which depends on what else this computer is doing
    assert list(passed.values()) == [True] * 8, report["report"]
    assert USER not in json.dumps(report, ensure_ascii=False)
