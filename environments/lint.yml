# The tools of ./dev lint, kept apart so that a first build need not download them.
channels:
  - conda-forge
dependencies:
  - clang-tools=22.1.0
  - clang=22.1.0
  - actionlint=1.*
  - shellcheck=0.11.*
  - ruff=0.16.*
  - python=3.13
  - pip
  - pip:
      - import-linter==2.18.*
      - mypy==2.*
