#!/bin/sh
# Sets up Trickletune if need be, then runs it. `./start.sh test` runs the tests instead.
# This script only checks the computer and finds a Python; scripts/bootstrap.py does the rest.
set -eu
here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)

fail() {
    printf '%s\n' "$*" >&2
    exit 2
}

# No Python would help a computer for which the pinned PyTorch has no wheel, so this comes before any download.
no_build="PyTorch, which Trickletune is built on, has no build for"
system=$(uname -s)
case $system in
    Darwin)
        # Under Rosetta, uname names an Intel processor even on Apple silicon.
        [ "$(PATH=$PATH:/usr/sbin sysctl -n hw.optional.arm64 2>/dev/null)" = 1 ] ||
            fail "$no_build Macs with an Intel processor. Use a Mac with Apple silicon, a PC, or Google Colab."
        macos=$(sw_vers -productVersion)
        [ "${macos%%.*}" -ge 14 ] ||
            fail "$no_build macOS $macos. Update to macOS 14 or newer in System Settings, and start again."
        download=cpython-3.11-macos-aarch64-none
        ;;
    Linux)
        processor=$(uname -m)
        case $processor in
            x86_64 | aarch64) ;;
            *) fail "$no_build $processor processors. Use a 64-bit Linux on x86-64 or ARM, or Google Colab." ;;
        esac
        case $(getconf GNU_LIBC_VERSION 2>/dev/null || ldd --version 2>&1) in
            *musl*) fail "$no_build a Linux that uses musl, such as Alpine. Use one with glibc, such as Ubuntu." ;;
            'glibc 2.'[0-9] | 'glibc 2.1'[0-9] | 'glibc 2.2'[0-7])
                fail "$no_build a Linux this old. Update to one with glibc 2.28 or newer, such as Ubuntu 20.04."
                ;;
        esac
        download=cpython-3.11-linux-$processor-gnu
        ;;
    MINGW* | MSYS* | CYGWIN*) fail "On Windows, start Trickletune with start.bat." ;;
    *) fail "$no_build $system. Use Windows, macOS or Linux." ;;
esac

objections=
for python in "$here/.venv/bin/python" python3 python3.13 python3.12 python3.11 python3.14 python \
    "$here"/.tools/python/cpython-3*/bin/python3; do
    # Apple's own python3 is too old, and running it opens a dialog that offers the developer tools.
    [ "$system $(command -v "$python")" != "Darwin /usr/bin/python3" ] || continue
    if objection=$("$python" "$here/scripts/check_python.py" 2>/dev/null </dev/null); then
        exec "$python" "$here/scripts/bootstrap.py" "$@"
    fi
    case $objections in
        *"$objection"*) ;; # one Python often has several names
        *) objections="$objections$objection\n" ;;
    esac
done

printf '%bTrickletune needs Python 3.11 to 3.14, and found none that it can use.\n' "$objections" >&2
printf 'Download one into the Trickletune folder now, with uv (about 60 MB)? [Y/n] ' >&2
read -r answer || answer=n
case $answer in
    '' | [Yy]*) ;;
    *) fail "Nothing was downloaded. Install Python 3.13 from https://www.python.org/downloads/ and start again." ;;
esac

if [ "$system" = Darwin ] && [ -z "${https_proxy:-}${HTTPS_PROXY:-}" ]; then
    # Unlike pip, curl does not read the proxy from System Settings.
    proxy=$(scutil --proxy 2>/dev/null |
        awk '{ set[$1] = $3 } END { if (set["HTTPSEnable"]) print set["HTTPSProxy"] ":" set["HTTPSPort"] }')
    [ -z "$proxy" ] || export https_proxy="http://$proxy"
fi
uv=$(command -v uv || echo "$here/.tools/uv")
if [ ! -x "$uv" ]; then
    installer=https://astral.sh/uv/install.sh
    { curl -LsSf "$installer" || wget -qO- "$installer"; } | UV_UNMANAGED_INSTALL="$here/.tools" sh >&2 || true
fi
export UV_PYTHON_INSTALL_DIR="$here/.tools/python"
export UV_SYSTEM_CERTS=1 # a company's proxy signs with a certificate that only the system trusts
if ! "$uv" python install --no-bin "$download" >&2 || ! python=$("$uv" python find --system --managed-python "$download"); then
    fail "Python could not be downloaded; the lines above say why. Start again, or install Python 3.13 from" \
        "https://www.python.org/downloads/ first."
fi
exec "$python" "$here/scripts/bootstrap.py" "$@"
