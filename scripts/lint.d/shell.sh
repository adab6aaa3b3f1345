# shellcheck shell=bash
need_apt shellcheck
{
  git ls-files '*.sh'
  git grep -l '^#!.*sh$' -- scripts .ci
} | sort -u | xargs shellcheck --external-sources
