"""Keeps this computer's proxy away from libraries that call loopback with a client that we cannot configure.

httpx takes a proxy from the environment, or from Windows' or macOS' settings, but ignores those systems' lists of
exceptions. An exception for loopback would not be enough: httpx fails on a SOCKS proxy even where it would not use it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_proxies() -> Iterator[None]:
    """Have each HTTP client that is made in the block use no proxy. Later ones, for downloads, use it as before."""
    earlier = {name: os.environ.get(name) for name in ("no_proxy", "NO_PROXY")}
    os.environ.update(dict.fromkeys(earlier, "*"))
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
