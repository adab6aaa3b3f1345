# shellcheck shell=bash disable=SC2154
need_pip lint ruff==0.14.0 mypy==1.18.2
"$cache/pip-lint/bin/ruff" check --quiet .
"$cache/pip-lint/bin/ruff" format --quiet --check .
git ls-files '*.py' ':!*/tests/*' ':!tests/*' | xargs -r "$cache/pip-lint/bin/mypy" --strict --ignore-missing-imports
