@echo off
rem Double-click this on Windows. It only finds a Python; scripts\bootstrap.py does the rest.
setlocal
chcp 65001 >nul
set "HERE=%~dp0"
if not exist "%HERE%scripts\bootstrap.py" goto still_zipped
set "CHECK=import sys, ensurepip; sys.exit(not (3, 11) <= sys.version_info < (3, 15))"

set PYTHON="%HERE%.venv\Scripts\python.exe"
rem Repairing .venv deletes it, which Windows forbids while its Python runs, so use the one it was made from.
if exist "%HERE%.venv\pyvenv.cfg" for /f "usebackq tokens=1,2,*" %%a in ("%HERE%.venv\pyvenv.cfg") do if "%%a"=="home" set PYTHON="%%c\python.exe"
%PYTHON% -c "%CHECK%" >nul 2>&1 && goto run
for %%v in (3.13 3.12 3.11 3.14) do py -%%v -c "%CHECK%" >nul 2>&1 && set "PYTHON=py -%%v" && goto run
set PYTHON=python
%PYTHON% -c "%CHECK%" >nul 2>&1 && goto run

echo Trickletune needs Python 3.11 to 3.14, and this computer has none.
choice /m "Download one into the Trickletune folder now, with uv (about 60 MB)"
if errorlevel 2 goto no_python
set "UV_UNMANAGED_INSTALL=%HERE%.tools"
set "UV_PYTHON_INSTALL_DIR=%HERE%.tools\python"
if not exist "%HERE%.tools\uv.exe" powershell -NoProfile -ExecutionPolicy Bypass -Command "irm https://astral.sh/uv/install.ps1 | iex"
"%HERE%.tools\uv.exe" python install --no-bin --no-registry 3.11 || goto no_python
for /d %%d in ("%HERE%.tools\python\cpython-3.11*") do set PYTHON="%%d\python.exe"

:run
%PYTHON% "%HERE%scripts\bootstrap.py" %*
set STATUS=%ERRORLEVEL%
rem After a double click, keep the window open so that the message can be read.
if not %STATUS%==0 if "%~1"=="" pause
exit /b %STATUS%

:no_python
echo No Python was downloaded. Install Python 3.13 from https://www.python.org/downloads/ and start again.
pause
exit /b 2

:still_zipped
echo Trickletune is still inside its ZIP file. Right-click the ZIP, choose Extract All, and start it from there.
pause
exit /b 2
