name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # fetches Windows' Python, PowerShell and actionlint
      - run: make install TORCH=cpu
      # As root, for network namespaces and to install Wine.
      - run: sudo env "PATH=$PATH" bash .ci/run

  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - run: brew install libomp # for LightGBM and XGBoost
      - run: make test

  windows:
    runs-on: windows-2025
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python scripts\install.py
      - run: .venv\Scripts\python -m pytest -m "not slow" -k "replica or sync or speed or order or decisions or verdict or devices"
      - run: .venv\Scripts\python scripts\demo.py trainer.steps=200
