"""Writes trained base weights: the blocks of the elevator's finished stages, and the master weights of a checkpoint.

`weights/store.py` describes the files, and reads them.
"""

from functools import partial
from itertools import count
from pathlib import Path

import torch
from trickletune.engine.files import file_digest, rename, sync, write_json
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.weights.mapping import DTYPES
from trickletune.engine.weights.saving import PIECE_WEIGHTS, Pending, stochastically_rounded, write_file
from trickletune.engine.weights.store import STORE, STORED_FILE, TRAINED_FILE, stored_files


class BlockStore:
    """The run's `store` folder, and the checksum of the newest file of each block in it."""

    def __init__(self, model: StreamedModel, run: Path, checkpoint: Path) -> None:
        """Start with the files that the checkpoint lists, if it exists."""
        self._model, self._folder = model, run / STORE
        self._digests = {path.name: digest for path, digest in stored_files(checkpoint).items()}

    def write_trained_blocks(self, step: int, seed: str) -> list[Path]:
        """Write each of the blocks that are being trained, and return the files. The model is not told yet."""
        model, meta_model, paths = self._model, self._model.meta_model, []
        self._folder.mkdir(exist_ok=True)
        for index in model.trained_blocks:
            tensors = {}
            for key in model.master.keys_in(model.blocks[index]):
                base, pieces = meta_model.files[key], model.parameters[key].detach().view(-1).split(PIECE_WEIGHTS)
                tensors[key] = stochastically_rounded(pieces, base.shape, DTYPES[base.dtype], f"{seed}/{step}/{key}")
            stem = f"block-{index:04d}-"
            temporary = self._folder / f"{stem}step-{step:08d}.draft"
            write_file(temporary, tensors)
            sync(temporary)
            digest = file_digest(temporary)
            path = _put_in_place(temporary, digest)
            self._digests = {name: other for name, other in self._digests.items() if not name.startswith(stem)}
            self._digests[path.name] = digest
            paths.append(path)
        sync(self._folder)
        return paths

    def save_checkpoint(self, checkpoint: Path) -> None:
        """Write the master weights into a checkpoint, with the list of the store's files that go with them."""
        write_json(checkpoint / STORED_FILE, self._digests)
        tensors = {
            key: Pending(torch.float32, tuple(value.shape), partial(_on_host, value))
            for key, value in self._model.parameters.items()
        }
        write_file(checkpoint / TRAINED_FILE, tensors)


def _put_in_place(temporary: Path, digest: str) -> Path:
    """Give a block's file its final name, and return that. A different file of the same name is never replaced.

    A run that went back to an earlier checkpoint meets its own older files, which a later checkpoint may still need.
    """
    names = (temporary.stem if number == 1 else f"{temporary.stem}-{number}" for number in count(1))
    paths = (temporary.with_name(f"{name}.safetensors") for name in names)
    path = next(path for path in paths if not path.exists() or file_digest(path) == digest)
    if path.exists():  # it is equal, and Windows could not replace it while an export reads it
        temporary.unlink()
    else:
        rename(temporary, path)
    return path


def _on_host(value: torch.Tensor) -> list[torch.Tensor]:
    return [value.detach().cpu()]
