"""Defines the exceptions that cross module boundaries."""

import errno


class UserError(Exception):
    """The user can put this right. The message names the cause and the remedy, and is shown as it is."""


class Stopped(Exception):
    """The user asked the work to stop."""


class Paused(Stopped):
    """The user means to carry on later, so the run's model is not written yet."""


def explain_os_error(error: OSError) -> str:
    """Word a failed read or write for someone who has never seen an errno."""
    where = f" ({error.filename})" if error.filename else ""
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
