#!/bin/sh
# Sets up Trickletune if need be, then runs it. `./start.sh test` runs the tests instead.
# This script only finds a Python; scripts/bootstrap.py does the rest.
set -eu
here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)

# The pinned packages have no builds for Python 3.15.
for python in "$here/.venv/bin/python" python3 python3.13 python3.12 python3.11 python3.14 python; do
    if "$python" -c 'import sys, ensurepip; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' >/dev/null 2>&1 </dev/null; then
        exec "$python" "$here/scripts/bootstrap.py" "$@"
    fi
done

echo "Trickletune needs Python 3.11 to 3.14, and this computer has none." >&2
printf 'Download one into the Trickletune folder now, with uv (about 60 MB)? [Y/n] ' >&2
read -r answer || answer=n
case $answer in
    '' | [Yy]*) ;;
    *)
        echo "Nothing was downloaded. Install Python 3.13 from https://www.python.org/downloads/ and start again." >&2
        exit 2
        ;;
esac

uv=$(command -v uv || echo "$here/.tools/uv")
if [ ! -x "$uv" ]; then
    installer=https://astral.sh/uv/install.sh
    { curl -LsSf "$installer" || wget -qO- "$installer"; } | UV_UNMANAGED_INSTALL="$here/.tools" sh >&2 || true
fi
export UV_PYTHON_INSTALL_DIR="$here/.tools/python"
if ! "$uv" python install --no-bin 3.11 >&2 || ! python=$("$uv" python find --system --managed-python 3.11); then
    echo "Python could not be downloaded. Check the internet connection and start again." >&2
    exit 2
fi
exec "$python" "$here/scripts/bootstrap.py" "$@"
