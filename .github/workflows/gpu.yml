name: GPU

# Not on pull requests: anyone could then run code on the GPU machine.
on:
  push:
    branches: [main]
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      profile:
        type: choice
        options: [smoke, ci, nightly]
        default: ci

permissions:
  contents: read

jobs:
  gpu:
    runs-on: ${{ vars.GPU_RUNNER || 'self-hosted' }}
    timeout-minutes: 120
    env:
      PROFILE: ${{ inputs.profile || (github.event_name == 'schedule' && 'nightly' || 'ci') }}
    steps:
      - uses: actions/checkout@v4
      - run: ci/gpu-job "$PROFILE"
      - if: always() && hashFiles('sparsecheck-out/report.md') != ''
        run: cat sparsecheck-out/report.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: sparsecheck-out
          path: sparsecheck-out
