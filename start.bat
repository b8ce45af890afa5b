@echo off
rem Double-click this on Windows. It only finds a Python; scripts\bootstrap.py does the rest.
rem A path may hold spaces, brackets, ampersands and percent signs. So each is quoted, and none is an argument of "call".
setlocal EnableExtensions DisableDelayedExpansion
chcp 65001 >nul
set "HERE=%~dp0"
if not exist "%HERE%scripts\bootstrap.py" goto still_zipped
if "%PROCESSOR_ARCHITECTURE%%PROCESSOR_ARCHITEW6432%"=="x86" goto windows_is_32_bit
rem scripts\installing\environment.py names this folder too.
set "SETUP=%USERPROFILE%\.trickletune"
if defined TRICKLETUNE_SETUP set "SETUP=%TRICKLETUNE_SETUP%"

set "EXPLAIN="
call :find_python
if defined PYTHON goto run

set "EXPLAIN=yes"
call :find_python
echo Trickletune needs Python 3.11 to 3.14, and found none that it can use.
echo Download one for Trickletune alone now? It comes through uv, and is about 60 MB.
choice
if not "%ERRORLEVEL%"=="1" goto declined
set "UV_UNMANAGED_INSTALL=%SETUP%\uv"
set "UV_PYTHON_INSTALL_DIR=%SETUP%\python"
rem A company's proxy may want the user's Windows login, and signs with a certificate that only Windows trusts.
set "UV_SYSTEM_CERTS=1"
if not exist "%SETUP%\uv\uv.exe" powershell -NoProfile -ExecutionPolicy Bypass -Command "[Net.WebRequest]::DefaultWebProxy.Credentials = [Net.CredentialCache]::DefaultCredentials; irm https://astral.sh/uv/install.ps1 | iex"
rem PyTorch has no build for Windows on ARM, so there too this is the x86-64 Python, which Windows 11 emulates.
if exist "%SETUP%\uv\uv.exe" "%SETUP%\uv\uv.exe" python install --no-bin --no-registry cpython-3.11-windows-x86_64-none
set "EXPLAIN="
call :find_python
if not defined PYTHON goto not_downloaded

:run
%PYTHON% "%HERE%scripts\bootstrap.py" %*
set STATUS=%ERRORLEVEL%
rem After a double click, keep the window open so that the message can be read.
if not %STATUS%==0 if "%~1"=="" pause
exit /b %STATUS%

rem Sets PYTHON to the command for the first Python that suits. With EXPLAIN, says why each one does not.
:find_python
set "PYTHON="
set "PARENT=%SETUP%\python"
call :try_subfolders
for %%v in (3.13 3.12 3.11 3.14) do (
    set "CANDIDATE=py.exe -%%v"
    call :try_candidate
)
set "CANDIDATE=python.exe"
call :try_candidate
set "PARENT=%LOCALAPPDATA%\Programs\Python"
call :try_subfolders
exit /b

:try_subfolders
if not exist "%PARENT%" exit /b
pushd "%PARENT%"
for /d %%d in (*) do (
    set CANDIDATE="%PARENT%\%%d\python.exe"
    call :try_candidate
)
popd
exit /b

:try_candidate
if defined PYTHON exit /b
if defined EXPLAIN %CANDIDATE% "%HERE%scripts\check_python.py" 2>nul
if defined EXPLAIN exit /b
%CANDIDATE% "%HERE%scripts\check_python.py" >nul 2>&1
if "%ERRORLEVEL%"=="0" set PYTHON=%CANDIDATE%
exit /b

:not_downloaded
echo Python could not be downloaded, or does not run on this computer.
:declined
echo Install the 64-bit Python 3.13 from https://www.python.org/downloads/windows/ and start again.
goto failed

:windows_is_32_bit
echo This is a 32-bit Windows, and PyTorch, which Trickletune is built on, needs a 64-bit one. Use another computer.
goto failed

:still_zipped
echo Trickletune is still inside its ZIP file. Right-click the ZIP, choose Extract All, and start it from there.

:failed
if "%~1"=="" pause
exit /b 2
