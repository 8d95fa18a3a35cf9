# Builds the wheels of a tagged release, and keeps them with the run. It publishes nothing.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        python: ["3.12", "3.13"]
        torch: ["2.10.0", "2.11.0", "2.11.0+cu128", "2.14.1", "2.16.0"]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: Build
        env:
          # This system's Highway is too new for manylinux.
          CMAKE_ARGS: -DLOCKSTEP_USE_APT=OFF
          TORCH: ${{ matrix.torch }}
          PYTHON: ${{ matrix.python }}
        run: |
          if [[ $TORCH == *+* ]]; then export PIP_EXTRA_INDEX_URL="https://download.pytorch.org/whl/${TORCH#*+}"; fi
          ./dev wheel --torch "$TORCH" --python "$PYTHON"
      - uses: actions/upload-artifact@v4
        with:
          name: torch-${{ matrix.torch }}-python-${{ matrix.python }}
          path: dist/*.whl
