name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: weights-1
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"

  macos:
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test
      # On the CPU, since the runners' virtual GPU is no test of a real one.
      - run: .venv/bin/lightning fit --config configs/demo.yaml --trainer.accelerator cpu
