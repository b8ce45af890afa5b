import tempfile
from unittest import mock

import torch
from trickletune.engine.streaming.offload import open_stack


def test_the_scratch_file_can_be_kept_off_the_runs_drive(tmp_path, monkeypatch):
    monkeypatch.setenv("TRICKLETUNE_SCRATCH", str(tmp_path))
    with mock.patch.object(tempfile, "TemporaryFile", wraps=tempfile.TemporaryFile) as opened:
        open_stack("disk", mock.Mock(torch=torch.device("cpu")), tmp_path / "cloud drive").close()
    opened.assert_called_once_with(dir=tmp_path)
