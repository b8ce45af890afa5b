"""Defines the exceptions that cross module boundaries."""

import errno
import re

VISUAL_CPP_DOWNLOAD = "https://aka.ms/vc14/vc_redist.x64.exe"
VISUAL_CPP_REMEDY = f"Download it from Microsoft at {VISUAL_CPP_DOWNLOAD}, run that file, and start Trickletune again."

# Windows' error numbers, which unlike its messages are the same in every language.
_DLL_NOT_LOADED = (126, 127, 1114)  # a library is missing, lacks a function, or crashed as it started
_DLL_BLOCKED = (225, 577, 1260, 4551)  # by an antivirus program, a signature check, a group policy or App Control
_PATH_TOO_LONG = 206
_PAGING_FILE_TOO_SMALL = 1455


class UserError(Exception):
    """The user can put this right. The message names the cause and the remedy, and is shown as it is."""


class Stopped(Exception):
    """The user asked the work to stop."""


class Paused(Stopped):
    """The user means to carry on later, so the run's model is not written yet."""


def explain_os_error(error: OSError) -> str:
    """Word an error of the operating system for someone who has never seen an errno.

    Most are failed reads and writes. On Windows, `import torch` also raises one when a DLL does not load.
    """
    number = getattr(error, "winerror", None)
    library = re.search(r'Error loading "(.+?)"', str(error))  # torch's own words
    file = library[1] if library else error.filename
    where = f" ({file})" if file else ""
    if number in _DLL_NOT_LOADED:
        return (
            f"Windows could not load a library{where}. The usual cause is that the Microsoft Visual C++ runtime, "
            f"which PyTorch needs, is missing or too old. {VISUAL_CPP_REMEDY}"
        )
    if number in _DLL_BLOCKED:
        return (
            f"Windows' security settings or an antivirus program blocked a file{where}. Allow it in Windows Security "
            "or in that program, or ask the computer's administrator to."
        )
    if number == _PAGING_FILE_TOO_SMALL:
        return (
            "Windows ran out of memory, and could not enlarge its paging file. Close other programs, free some "
            "space on the system's drive, and try again."
        )
    if number == _PATH_TOO_LONG or error.errno == errno.ENAMETOOLONG:
        return f"A path is longer than this system allows{where}. Choose a shorter name, or a folder nearer the top."
    return (
        f"A file could not be read or written{where}: {error.strerror or error}. "
        "Check that the drive is connected, has free space and lets you write there."
    )


class BrokeDown(UserError):
    """Training cannot go on with these settings, so resuming would not help."""


class Overflowed(UserError):
    """The model's numbers outgrew fp16. Resuming goes on in fp32."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out. Most of torch's allocators say so only in their message."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "CUBLAS_STATUS_ALLOC_FAILED")
    by_words = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return by_words or isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
