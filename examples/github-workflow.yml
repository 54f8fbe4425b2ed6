# Gates a change on the server's speed. Copy it to .github/workflows/, for a runner that can reach the server.
# The run must meet its SLOs, and be no worse than the baseline. A result that cannot be told fails too.
# The baseline stays until somebody runs this with `accept`, so that small losses cannot add up unseen.
name: LLM speed
on:
  push:
  workflow_dispatch:
    inputs:
      accept:
        description: Make this build the baseline
        type: boolean
concurrency: llm-speed # two at once would slow each other

jobs:
  gate:
    runs-on: self-hosted
    env:
      TARGET: ${{ vars.LLM_URL }}
      TIDEGAUGE_API_KEY: ${{ secrets.LLM_API_KEY }}
      ACCEPT: ${{ inputs.accept }}
      DURATION: 3m
      LEAST_THROUGHPUT: "50"
    steps:
      - name: Install tidegauge, from the git URL or wheel in the variable TIDEGAUGE_SOURCE
        run: python3 -m venv venv && venv/bin/pip install "$SOURCE" && echo "$PWD/venv/bin" >> "$GITHUB_PATH"
        env:
          SOURCE: ${{ vars.TIDEGAUGE_SOURCE }}

      - uses: actions/cache@v5 # saved only when every step has passed
        with:
          path: baseline.tgrun
          key: tidegauge-${{ github.run_id }}
          restore-keys: tidegauge-

      - name: Meet the SLOs
        run: |
          rm -rf tidegauge.duckdb* results
          tidegauge run synthetic --target "$TARGET" --users 4 --duration "$DURATION" --seed 1 \
            --name candidate --tag "commit=$GITHUB_SHA" \
            --slo 'ttft.p95<2s' --slo 'errors<1%' --slo "throughput>$LEAST_THROUGHPUT" \
            --junit results/junit.xml --html results/report.html

      - name: Be no worse than the baseline
        run: |
          if [ -f baseline.tgrun ] && [ "$ACCEPT" != true ]; then
            tidegauge import baseline.tgrun --name baseline
            trap 'cat results/comparison.md >> "$GITHUB_STEP_SUMMARY"' EXIT
            tidegauge compare baseline candidate --strict --min-change 10% --markdown results/comparison.md
          else
            echo "::warning::Nothing was compared. This build is now the baseline."
            tidegauge export candidate -o baseline.tgrun
          fi

      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: tidegauge
          path: results
