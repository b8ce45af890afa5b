"""Makes a process believe in its simulated GPU: at once where no torch is needed, and in torch on its import."""

import importlib.util
import sys
from types import SimpleNamespace

from tests.support.nvml import Nvml
from tests.support.simulated.profiles import UUID, own_profile


def install():
    from trickletune.engine.hardware import computer

    profile = own_profile()
    computer.torch_build = lambda: profile.build  # before the other modules import it by name
    from trickletune.engine.hardware import process

    process.under_windows = lambda: profile.windows
    if profile.build == "cuda":
        Nvml([_NvmlCard(profile)]).install(SimpleNamespace(setattr=setattr))
    sys.meta_path.insert(0, _AfterTorch())


class _NvmlCard(dict):
    """The GPU as NVML describes it. Its free memory follows what this process and the others hold."""

    def __init__(self, profile):
        super().__init__(name=profile.name, capability=profile.capability, uuid=f"GPU-{UUID}")
        self._profile = profile

    def __missing__(self, key):
        if key != "memory":
            raise KeyError(key)
        state = sys.modules.get("tests.support.simulated.state")
        used_gib = (state.gpu.allocated + state.gpu.others) / 2**30 if state else self._profile.others_gib
        return self._profile.memory_gib, max(0, self._profile.memory_gib - used_gib)


class _AfterTorch:
    """An import hook that adds the simulated backend to torch as soon as torch has loaded."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        position = sys.meta_path.index(self)
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(position, self)  # this may have been only a question, and not an import
        load = spec.loader.exec_module

        def load_and_simulate(module):
            load(module)
            importlib.import_module("tests.support.simulated.backend").install()

        spec.loader.exec_module = load_and_simulate
        return spec
