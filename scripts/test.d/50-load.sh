# shellcheck shell=bash
scripts/load --short
