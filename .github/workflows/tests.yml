name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - if: runner.os != 'Windows'
        run: ./start.sh test
      - if: runner.os == 'Windows'
        shell: cmd
        run: start.bat test
      # Check this computer, as a user would. It runs even after a failed test, since its report says much.
      - if: ${{ !cancelled() && runner.os != 'Windows' }}
        run: ./start.sh check
      - if: ${{ !cancelled() && runner.os == 'Windows' }}
        shell: cmd
        run: start.bat check
