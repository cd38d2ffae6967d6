name: New TileLang releases

on:
  schedule:
    - cron: "43 5 * * *"
  workflow_dispatch:

permissions:
  contents: read
  issues: write

jobs:
  watch:
    runs-on: ${{ vars.GPU_RUNNER || 'self-hosted' }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: ci/watch-release
      - name: Publish the report, once
        if: failure() && hashFiles('sparsecheck-out/regression.md') != ''
        env:
          GH_TOKEN: ${{ github.token }}
          REPORT: sparsecheck-out/regression.md
        run: |
          cat "$REPORT" >>"$GITHUB_STEP_SUMMARY"
          title=$(sed -n '1s/^## //p' "$REPORT")
          titles=$(gh issue list --state all --limit 1000 --json title --jq '.[].title')
          if ! grep -Fxq -- "$title" <<<"$titles"; then
            head -c 65000 "$REPORT" | gh issue create --title "$title" --body-file -
          fi
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: bisect
          path: sparsecheck-out
