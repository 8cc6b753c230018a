name: trainmark
description: Fail a pull request that slows training down, by comparing it with its base commit.

inputs:
  options:
    description: >-
      What to measure, as for `trainmark compare`: `--model net.py:build`, or
      `-- python train.py`. Quotes group words, and nothing is expanded.
    required: true
  base:
    description: The commit to compare with. By default, the one that the change is applied to.
    default: ""
  tolerance:
    description: Largest slowdown that still passes.
    default: 3%
  budget:
    description: Time limit, such as 10m.
    default: 10m
  junit:
    description: A file for the verdict as JUnit XML.
    default: ""
  allow-inconclusive:
    description: Whether to succeed when the time runs out before the verdict is clear.
    default: "false"
  working-directory:
    description: The folder to run in.
    default: .

runs:
  using: composite
  steps:
    - name: Install trainmark
      shell: bash
      run: command -v trainmark || python -m pip install "$GITHUB_ACTION_PATH"

    - name: Fetch the base commit
      id: base
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        BASE: ${{ inputs.base }}
        EVENT_BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
      run: |
        # A pull request is checked out merged into its target, which may be newer than the event's.
        if [[ -z $BASE && $GITHUB_EVENT_NAME == pull_request && $(git rev-parse HEAD) == "$GITHUB_SHA" ]]; then
          BASE=$(git cat-file commit HEAD | sed -n '2s/^parent //p')
        fi
        BASE=${BASE:-$EVENT_BASE}
        if [[ $BASE =~ ^0*$ ]]; then
          echo "::error::This event has no base commit. Set the input 'base'."
          exit 2
        fi
        if ! commit=$(git rev-parse --quiet --verify --end-of-options "$BASE^{commit}"); then
          depth=()
          if [[ $(git rev-parse --is-shallow-repository) == true ]]; then depth=(--depth=1); fi
          git fetch --no-tags "${depth[@]}" -- origin "${BASE#origin/}"
          commit=$(git rev-parse "FETCH_HEAD^{commit}")
        fi
        echo "commit=$commit" >> "$GITHUB_OUTPUT"

    - name: Compare the commits
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        BASE: ${{ steps.base.outputs.commit }}
        OPTIONS: ${{ inputs.options }}
        TOLERANCE: ${{ inputs.tolerance }}
        BUDGET: ${{ inputs.budget }}
        JUNIT: ${{ inputs.junit }}
        ALLOW_INCONCLUSIVE: ${{ inputs.allow-inconclusive }}
      run: |
        words=(--tolerance "$TOLERANCE" --budget "$BUDGET" --markdown "$GITHUB_STEP_SUMMARY")
        if [[ -n $JUNIT ]]; then words+=(--junit "$JUNIT"); fi
        python -c 'import os, shlex; [print(w, end="\0") for w in shlex.split(os.environ["OPTIONS"])]' > "$RUNNER_TEMP/options"
        while IFS= read -r -d '' word; do words+=("$word"); done < "$RUNNER_TEMP/options"
        status=0
        trainmark compare --a "--commit $BASE" --b "--commit HEAD" "${words[@]}" || status=$?
        if [[ $status == 4 && $ALLOW_INCONCLUSIVE == true ]]; then
          echo "::warning::The comparison was inconclusive."
          status=0
        fi
        exit "$status"
