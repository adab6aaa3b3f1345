# shellcheck shell=bash disable=SC2016
# Every test that the threat model names exists, and so does every file that a page links to.
while read -r test_name; do
  git grep -q "fn $test_name(" -- '*.rs' || die "docs/threat-model.md names $test_name, which is no test"
done < <(awk -F'|' '{ print $3 }' docs/threat-model.md | grep -oP '\w+(?=`)')

while IFS=: read -r page link; do
  [ -e "$(dirname "$page")/$link" ] || die "$page links to $link, which does not exist"
done < <(git grep -oP '\]\(\K[^)#:]+(?=[)#])' -- README.md 'docs/*.md')
