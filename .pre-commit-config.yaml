# The hooks use the tools in .venv, so that they agree with CI: run `make lint`, then `.venv/bin/pre-commit install`.
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff, entry: .venv/bin/ruff check --fix --force-exclude, language: system, types: [python] }
      - { id: format, name: format, entry: .venv/bin/ruff format --force-exclude, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, types: [python], pass_filenames: false }
      - { id: imports, name: imports, entry: .venv/bin/lint-imports, language: system, pass_filenames: false }
