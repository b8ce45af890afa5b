"""Reads why pip failed from its output. The set-up script imports this, so it uses only the standard library.

Windows translates its error messages, so its errors are recognised by their numbers. pip ends nearly every failure to
reach a server with "No matching distribution", and warns of connections that it later retried with success. So the
causes are tried in order, from the most certain to the least.
"""

import re
from dataclasses import dataclass
from typing import Literal

Cause = Literal["disk", "path", "access", "memory", "damaged", "certificate", "proxy", "network", "no wheel", "unknown"]

_SIGNS: tuple[tuple[Cause, str, str], ...] = (
    (
        "disk",
        r"\[Errno 28\]|\[WinError (39|112)\]|No space left on device|Disk quota exceeded",
        "The disk filled up. Free some space, and try again.",
    ),
    (
        "path",
        r"\[WinError 206\]|enable-long-paths|File name too long",
        "A file's path was longer than this system allows. Install into a folder with a shorter path.",
    ),
    (
        "access",
        r"OSError: \[(Errno (13|30)|WinError (5|32|225))\]",
        "A file is in use or may not be written. Close any other Trickletune window, check whether an antivirus "
        "program has blocked it, and try again.",
    ),
    ("memory", r"^MemoryError", "The memory ran out. Close other programs, and try again."),
    (
        "damaged",
        r"DO NOT MATCH THE HASHES|Wheel .* is invalid|BadZipFile",
        "A download arrived incomplete or damaged. Check the internet connection, and try again.",
    ),
    (
        "certificate",
        r"CERTIFICATE_VERIFY_FAILED|ssl-verification-failed",
        "The download site's certificate was not trusted. Check the computer's date and time. A school's or "
        "company's network can also cause this: try another network, or ask its administrator.",
    ),
    (
        "proxy",
        r"ProxyError|proxy-connection-failed|InvalidProxyURL|Missing dependencies for SOCKS",
        "The proxy server that this computer is set to use did not let the download through. Check the proxy in the "
        "system's network settings, or try another network.",
    ),
    (
        "network",
        r"NewConnectionError|NameResolutionError|(Connect|Read)TimeoutError|ProtocolError|IncompleteRead|SSLError"
        r"|Connection(Reset|Aborted)Error|HTTP error \d+|too many \d+ error responses"
        r"|connection-(failed|timeout)|incomplete-download",
        "The download site could not be reached, or the connection broke. Check the internet connection, and try "
        "again.",
    ),
)
_NOT_FOUND = re.compile(r"No matching distribution found for (\S+)|Failed building wheel for (\S+)")


@dataclass(frozen=True)
class PipFailure:
    """Why one `pip install` failed."""

    cause: Cause
    advice: str
    """The cause and its remedy, in sentences for the user."""
    found_nothing: bool
    """pip never found the package, as opposed to failing while it downloaded or unpacked it."""


def read_pip_failure(output: str) -> PipFailure:
    """Find the cause in all that a failed pip printed."""
    missing = _NOT_FOUND.search(output)
    for cause, pattern, advice in _SIGNS:
        if re.search(pattern, output, re.MULTILINE):
            return PipFailure(cause, advice, found_nothing=bool(missing))
    if missing:
        advice = f"The download site offered no build of {missing[1] or missing[2]} for this computer and its Python."
        if "(from versions: none)" in output:  # pip is silent about an index that answers 403 or 404
            advice += " It listed no version at all, so a network filter may be blocking it: try another network."
        return PipFailure("no wheel", advice, found_nothing=True)
    lines = output.strip().splitlines() or ["nothing"]
    errors = [line for line in lines if line.lower().startswith("error")]
    return PipFailure("unknown", f'The installer reported "{(errors or lines)[-1].strip()}".', found_nothing=False)
