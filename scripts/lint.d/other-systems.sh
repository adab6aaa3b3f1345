# shellcheck shell=bash
scripts/lint-macos
