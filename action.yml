name: cdmpp check
description: Fail when a model's estimated latency regresses or is over its budget. It needs no GPU.
branding:
  icon: activity
  color: green

# A list has one item on each line. No input is split at spaces or expanded, so a pattern such as *.onnx is a name.
inputs:
  models:
    description: Models, one on each line. Without any, the cases come from cdmpp.toml or pyproject.toml.
  devices:
    description: Devices, one on each line.
  baseline:
    description: The baseline file to compare with.
  update:
    description: true to write the estimates to the baseline. The action commits nothing.
    default: "false"
  accept-changes:
    description: With update, true to take changed models into a stale baseline too.
    default: "false"
  prune:
    description: With update, true to drop the baseline's other cases.
    default: "false"
  against:
    description: >-
      Instead of a baseline, git:REV, the old model, or a folder with the old models at the same relative paths.
      A pull request that has nothing else to compare with is compared with its base.
  tolerance:
    description: How much slower a case may get, such as 5%.
  budget-ms:
    description: The latency that no case may exceed.
  config:
    description: The file that lists the cases.
  batch:
    description: Batch sizes, such as 1,8.
  dims:
    description: Named dimensions, such as seq=128,384, one on each line.
  shapes:
    description: Shapes of inputs, such as image:1x3x224x224, one on each line.
  dtype:
    description: Precisions, such as fp16,int8.
  weight-dtype:
    description: int4, int8 or fp8, as if the weights were quantised.
  prompt-tokens:
    description: The length of a language model's prompt.
  output-tokens:
    description: The number of tokens that a language model makes.
  predictor:
    description: A folder from cdmpp train.
  runtime:
    description: The runtime to estimate for.
  streams:
    description: The number of streams.
  strict:
    description: true to make a fallback price an error.
    default: "false"
  requirements:
    description: >-
      A pip requirements file, with what your modules import. PyTorch is installed with it, and without it if `models`
      names a module.
  working-directory:
    description: The folder that paths count from.
    default: .
  python-version:
    description: The Python that cdmpp runs on, 3.11 or newer. The job's own stays as it is.
    default: "3.11"

outputs:
  exit-code:
    description: 0 if it passed, 1 if it failed, 2 for bad input, 4 for a stale baseline.
    value: ${{ steps.check.outputs.exit-code }}
  markdown:
    description: The path of the Markdown report. After bad input, this and the other paths are empty.
    value: ${{ steps.check.outputs.markdown }}
  junit:
    description: The path of the JUnit XML.
    value: ${{ steps.check.outputs.junit }}
  benchmark-json:
    description: The path of the JSON for github-action-benchmark.
    value: ${{ steps.check.outputs.benchmark-json }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - id: install
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/.github/action/install.sh"
      working-directory: ${{ inputs.working-directory }}
      env:
        INPUT_MODELS: ${{ inputs.models }}
        INPUT_REQUIREMENTS: ${{ inputs.requirements }}
        PYTHON: ${{ steps.python.outputs.python-path }}
    - id: check
      shell: bash
      run: bash "$GITHUB_ACTION_PATH/.github/action/check.sh"
      working-directory: ${{ inputs.working-directory }}
      env:
        CDMPP: ${{ steps.install.outputs.cdmpp }}
        BASE_SHA: ${{ github.event.pull_request.base.sha }}
        INPUT_MODELS: ${{ inputs.models }}
        INPUT_DEVICES: ${{ inputs.devices }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_UPDATE: ${{ inputs.update }}
        INPUT_ACCEPT_CHANGES: ${{ inputs.accept-changes }}
        INPUT_PRUNE: ${{ inputs.prune }}
        INPUT_AGAINST: ${{ inputs.against }}
        INPUT_TOLERANCE: ${{ inputs.tolerance }}
        INPUT_BUDGET_MS: ${{ inputs.budget-ms }}
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_BATCH: ${{ inputs.batch }}
        INPUT_DIMS: ${{ inputs.dims }}
        INPUT_SHAPES: ${{ inputs.shapes }}
        INPUT_DTYPE: ${{ inputs.dtype }}
        INPUT_WEIGHT_DTYPE: ${{ inputs.weight-dtype }}
        INPUT_PROMPT_TOKENS: ${{ inputs.prompt-tokens }}
        INPUT_OUTPUT_TOKENS: ${{ inputs.output-tokens }}
        INPUT_PREDICTOR: ${{ inputs.predictor }}
        INPUT_RUNTIME: ${{ inputs.runtime }}
        INPUT_STREAMS: ${{ inputs.streams }}
        INPUT_STRICT: ${{ inputs.strict }}
