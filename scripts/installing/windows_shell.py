"""Asks Windows' shell where the desktop is, and has it write a shortcut.

This calls the COM interface IShellLinkW directly. Paths then travel as Unicode arguments, and never through a script's
quoting or a code page, and it works where PowerShell is forbidden.
"""

import ctypes
import sys
import uuid
from pathlib import Path

_SHELL_LINK_CLASS = "00021401-0000-0000-c000-000000000046"
_SHELL_LINK_INTERFACE = "000214f9-0000-0000-c000-000000000046"
_PERSIST_FILE_INTERFACE = "0000010b-0000-0000-c000-000000000046"
_IN_PROCESS_SERVER = 1
_DESKTOP_DIRECTORY = 0x10
_MAX_PATH = 260

# Each method's position in its interface's table.
_QUERY_INTERFACE, _RELEASE = 0, 2
_SET_DESCRIPTION, _SET_WORKING_DIRECTORY, _SET_ICON_LOCATION, _SET_PATH = 7, 9, 17, 20
_SAVE = 6


def desktop_folder() -> Path:
    """Return the desktop's folder, which OneDrive or a company's policy may have moved."""
    path = ctypes.create_unicode_buffer(_MAX_PATH)
    _library("shell32").SHGetFolderPathW(None, _DESKTOP_DIRECTORY, None, 0, path)
    return Path(path.value)


def write_link(link: Path, target: Path, icon: Path, description: str) -> None:
    ole = _library("ole32")
    ole.CoInitialize(None)
    shell_link, file = ctypes.c_void_p(), ctypes.c_void_p()
    try:
        interface = _guid(_SHELL_LINK_INTERFACE)
        ole.CoCreateInstance(_guid(_SHELL_LINK_CLASS), None, _IN_PROCESS_SERVER, interface, ctypes.byref(shell_link))
        _call(shell_link, _SET_PATH, str(target))
        _call(shell_link, _SET_WORKING_DIRECTORY, str(target.parent))
        _call(shell_link, _SET_DESCRIPTION, description)
        _call(shell_link, _SET_ICON_LOCATION, str(icon), 0)
        _call(shell_link, _QUERY_INTERFACE, _guid(_PERSIST_FILE_INTERFACE), ctypes.byref(file))
        _call(file, _SAVE, str(link), 1)
    finally:
        for reference in filter(None, (file, shell_link)):
            _call(reference, _RELEASE)


def _guid(text: str) -> bytes:
    return uuid.UUID(text).bytes_le


def _library(name: str) -> ctypes.CDLL:
    """Load a library whose functions raise OSError when they return a failure."""
    if sys.platform != "win32":
        raise OSError("only Windows makes this kind of shortcut")
    return ctypes.OleDLL(name)


def _call(interface: ctypes.c_void_p, position: int, *arguments: object) -> None:
    """Call a method of a COM object, and raise OSError if it fails."""
    if sys.platform == "win32":
        table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))).contents
        types = [{str: ctypes.c_wchar_p, int: ctypes.c_int}.get(type(each), ctypes.c_void_p) for each in arguments]
        ctypes.WINFUNCTYPE(ctypes.HRESULT, ctypes.c_void_p, *types)(table[position])(interface, *arguments)
