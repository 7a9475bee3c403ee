name: Action

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  action:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Within a budget
        uses: ./
        with:
          models: |
            zoo:resnet50
            zoo:mobilenet_v2
          devices: |
            a100
            t4
          budget-ms: 100
      - name: Over a budget
        id: over
        continue-on-error: true
        uses: ./
        with:
          models: zoo:resnet50
          devices: t4
          budget-ms: 0.01
      - name: That failed, and left its reports
        env:
          OUTCOME: ${{ steps.over.outcome }}
          CODE: ${{ steps.over.outputs.exit-code }}
          JUNIT: ${{ steps.over.outputs.junit }}
        run: |
          test "$OUTCOME $CODE" = "failure 1"
          grep "<failure" "$JUNIT"
