"""Set Trickletune up if need be, then run it or its tests. Every start script ends up here.

This script and the package `installing` use only the standard library, since nothing else is installed yet.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "scripts")]

from installing.console import say  # noqa: E402
from installing.environment import Environment  # noqa: E402
from installing.shortcut_offer import offer_shortcut  # noqa: E402
from installing.steps import ensure_installed  # noqa: E402
from trickletune.engine.errors import UserError, explain_os_error  # noqa: E402


def main(arguments: list[str]) -> int:
    """Set up, then run pytest if the first argument is `test`, and the `trickletune` command otherwise."""
    tests = arguments[:1] == ["test"]
    try:
        environment = Environment.of(ROOT)
        ensure_installed(environment, tests)
        if not arguments:
            offer_shortcut(ROOT)
    except (UserError, OSError) as error:
        say(explain_os_error(error) if isinstance(error, OSError) else str(error))
        return 2
    except KeyboardInterrupt:
        say("Set-up was interrupted. Start Trickletune again to finish it.")
        return 130
    if tests:
        os.chdir(ROOT)
    os.environ.update(environment.variables())
    module = ["pytest", *arguments[1:]] if tests else ["trickletune", *arguments]
    return hand_over([str(environment.python), "-P", "-m", *module])


def hand_over(command: list[str]) -> int:
    """Replace this process with the command. On Windows, run it as a child and return its exit status."""
    if os.name != "nt":
        os.execv(command[0], command)
    # Windows has no exec. Ctrl-C reaches the child too, which decides what it means.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
