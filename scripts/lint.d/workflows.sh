# shellcheck shell=bash disable=SC2154
need_conda actionlint actionlint
"$cache/conda-actionlint/bin/actionlint" .github/workflows/*.yml
