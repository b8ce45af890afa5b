"""The `trickletune` command, which `python -m trickletune` also runs."""

import gc
import sys

from trickletune import launch


def main() -> None:
    gc.disable()  # what the imports create lives as long as the process, so collecting it is time wasted
    from trickletune.engine import cli

    gc.freeze()
    gc.enable()
    sys.exit(cli.main(launch))


if __name__ == "__main__":
    main()
