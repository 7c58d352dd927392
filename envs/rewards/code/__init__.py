"""The components of `CodeReward`.

| Process | Modules |
|---|---|
| The trainer | `extraction`, `suite`, `grading` |
| The trainer, on the tests' source | `analysis`, `name_resolution`, `mutation`, `isolation`, `record_classes` |
| The trainer, for those analyses | `data_flow` |
| The solution's sandbox | `solution_server`, `program_runner`, `connection`, `codec`, `json_text` |
| The tests' sandbox | `suite_runner`, `solution_client`, `proxy`, `shared_state`, `connection`, `codec`, `json_text` |

Two interpreters start for each completion, so the sandboxed modules defer slow imports such as `typing`.
"""
