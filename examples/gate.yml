# A GitHub Actions workflow that gates pull requests on speed. Copy it to .github/workflows/.
#
# Commit two baselines first:
#   cktune gate record shapes.csv --set kernels.toml -o perf/baseline.json
#   cktune gate record --static --arch gfx942 --set kernels.toml -o perf/static.json
#
# A check reads shapes.csv and kernels.toml again, and verifies what a pull request adds to them.
#
# To accept a slowdown, record the baseline again in the pull request and have a maintainer add
# the label accept-slowdown. A wrong result fails whatever the label.
name: performance
on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]
permissions:
  contents: read

jobs:
  gate:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {baseline: baseline, runner: [self-hosted, gpu]} # Any card of the recorded model.
          - {baseline: static, runner: [self-hosted, rocm]} # A compiler, and no GPU.
    runs-on: ${{ matrix.runner }}
    env:
      BASELINE: perf/${{ matrix.baseline }}.json
      TARGET: ${{ github.event.pull_request.base.sha }}
      ACCEPTED: ${{ contains(github.event.pull_request.labels.*.name, 'accept-slowdown') }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - name: Install cktune, at the version that requirements.txt pins
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install -r requirements.txt
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Check against the target branch's baseline
        # A pull request that brought its own baseline would set its own standard.
        shell: bash
        run: |
          git show "$TARGET:$BASELINE" > "$RUNNER_TEMP/baseline.json"
          accept=()
          if [ "$ACCEPTED" = true ]; then accept=(--accept '*'); fi
          cktune gate check "$RUNNER_TEMP/baseline.json" "${accept[@]}" \
            --markdown "$GITHUB_STEP_SUMMARY" --junit gate.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate-${{ matrix.baseline }}
          path: gate.xml
