import json
import random
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import yaml

from trainmark.cli.main import app
from trainmark.core.errors import UsageError
from trainmark.core.result import Machine, Software
from trainmark.core.yaml_document import load_document
from trainmark.spec import make_spec
from trainmark.spec.command_line import command_for
from trainmark.suites.conditions import Conditions, _unmet
from trainmark.suites.file import SuiteOverrides, built_in_suites, read_suite
from trainmark.suites.schema import suite_schema

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLE = re.search(r"```yaml\n(.*?)```", (DOCS / "suites.md").read_text(), re.S)[1]


def test_matrix_zip_and_exclude_expand_in_order(specs):
    found = specs("""
        runs:
          - benchmark: train
            zip: {model: [alexnet, resnet50], batch_size: [512, 64]}
            matrix: {framework: [torch, jax]}
            exclude: [{framework: JAX, batch_size: 5.12e2}]
    """)
    assert [(s.model, s.batch_size, s.framework) for s in found] == [
        ("alexnet", 512, "torch"),
        ("resnet50", 64, "torch"),
        ("resnet50", 64, "jax"),
    ]


def test_later_layers_win_and_labels_and_variables_merge(specs):
    first, second, command, _ = specs(
        """
        labels: {team: infra}
        defaults: {steps: 5, seed: 1, repeats: 2, env: {A: 1}}
        targets:
          one: {host: a, seed: 2}
          two: {host: [b, c], each: yes}
        runs:
          - {benchmark: train, name: r, steps: null, env: {B: 2}, label: {team: ml}}
          - command: python 'my job.py' $(id)
        """,
        options={"repeats": 3, "label": ["x=y"]},
    )
    assert (first.host, first.seed, first.steps, first.repeats) == (("a",), 2, None, 3)
    assert (second.host, second.each, second.seed) == (("b", "c"), True, 1)
    assert first.env == {"A": "1", "B": "2"}
    assert first.label == {"suite": "nightly", "run": "r", "target": "one", "team": "ml", "x": "y"}
    assert command.command == ("python", "my job.py", "$(id)")


def test_values_mean_what_the_user_meant(specs):
    (spec,) = specs("""
        runs:
          - benchmark: Train
            Learning-Rate: 1e-3
            compile: no
            steps: 010
            label: {version: 2.10, country: no, time: 12:30, day: 2027-01-02}
    """)
    assert (spec.learning_rate, spec.compile, spec.steps) == (0.001, False, 10)
    labels = {"version": "2.10", "country": "no", "time": "12:30", "day": "2027-01-02"}
    assert labels.items() <= spec.label.items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(suite_file, encoding):
    file = suite_file(EXAMPLE)
    clean = read_suite(str(file), SuiteOverrides()).entries
    file.write_bytes(f"\n{EXAMPLE}\n\n".replace("\n", "\r\n").encode(encoding))
    assert read_suite(str(file), SuiteOverrides()).entries == clean
    assert len(clean) > 5


RUN = "runs:\n- benchmark: train\n  "
MISTAKES = {
    RUN + "bach_size: 4": "line 3: Unknown key 'bach_size'. Did you mean batch_size",
    RUN + "steps: 4\n  steps: 5": "line 4: steps is already given on line 3",
    RUN + "batch_size: 4\n  batch-size: 5": "line 4: batch_size is already given",
    RUN + "steps: 0": "line 3: --steps must be above 0",
    RUN + "steps: 1,000": "line 3: Expected a number",
    RUN + "steps: 2.5": "line 3: --steps takes a whole number",
    RUN + "seed: 1\n  cache: true": "line 4: --cache needs --data",
    RUN + "seed: 1\n  model: resnet51": "line 4: Unknown model",
    RUN + "data: /no/such/folder": "line 3: --data /no/such/folder does not exist",
    RUN + "model: [lenet, alexnet]": "line 3: Expected one value. Several go under `matrix:`",
    RUN + "matrix: {seed: []}": "line 3: The axis seed has no values",
    RUN + "seed: 1\n  matrix: {seed: [2]}": "line 4: seed is also given on line 3",
    RUN + "zip:\n    seed: [1, 2]\n    steps: [3]": "line 5: steps has 1 values, but seed has 2",
    RUN + "matrix: {seed: [1]}\n  exclude: [{seed: 2}]": "line 4: This exclusion matches no",
    RUN + "matrix: {exclude: []}": "line 3: `exclude:` belongs beside",
    RUN + "targets: [a100]": "line 3: Unknown target",
    RUN + "only: {framework_version: 2.10}": "line 3: '2.10' is not a range",
    RUN + "only:\n    framework_version: >=2.0": "line 4: .*Quote text that starts with >",
    RUN + "model: !!python/object/apply:os.getcwd []": "line 3: The tag",
    RUN + "seed: &a [*a]": "line 3: No anchor",
    RUN + "seed: " + "[" * 40 + "]" * 40: "line 3: Nested deeper",
    RUN + "seed: 1\n---\nruns: []": "line 5: A second document",
    RUN + f"matrix: {{seed: &n {list(range(1, 200))}, steps: *n, warmup: *n}}": "7,880,599 runs",
    "defaults: {sweeps: 4}\n" + RUN: "line 1: No run of this suite has the option sweeps",
    "targets: {a: {host: a}}\n" + RUN + "host: b": "line 4: host is also set by the target",
    "runs:\n- benchmrk: train": "line 2: .*Did you mean benchmark",
    "runs:\n- command: python x.py | tee log": "line 2: Commands are not run in a shell",
    "runs:\n\t- benchmark: train": "line 2: This is not YAML",
    "gates: [{metric: throughput}]\n" + RUN: "line 1: ",
    "": "line 1: The suite has no runs",
    "a: &0 [x, x]\n"
    + "".join(f"k{n}: &{n + 1} [*{n}, *{n}]\n" for n in range(40)): "more than the limit",
}


@pytest.mark.parametrize(("text", "message"), MISTAKES.items(), ids=MISTAKES.values())
def test_a_mistake_is_named_with_its_line(specs, text, message):
    with pytest.raises(UsageError, match=message):
        specs(text)


def test_a_flag_never_pins_an_axis_or_goes_unused(specs):
    with pytest.raises(UsageError, match="line 3: --device would override this axis"):
        specs(RUN + "matrix: {device: [cpu, gpu]}", options={"device": "cpu"})
    with pytest.raises(UsageError, match="Did you mean imagenet"):
        specs(RUN + "real_data: imagenet", data={"imagnet": "/"})


def test_merge_keys_yield_to_a_mapping_s_own(suite_file):
    found = load_document(suite_file("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}")).mapping()["b"]
    assert {key: value.text() for key, value in found.mapping().items()} == {"x": "1", "y": "3"}


def test_any_damage_gives_a_suite_or_a_message(suite_file):
    rng, refused = random.Random(0), 0
    for _ in range(150):
        at = rng.randrange(len(EXAMPLE))
        junk = rng.choice(["", "[", "{", ": ", "\n", "- ", "~", "*", "[]", "{}", "\n  "])
        file = suite_file(EXAMPLE[:at] + junk + EXAMPLE[at + rng.randrange(12) :])
        try:
            read_suite(str(file), SuiteOverrides())
        except UsageError as error:
            refused += f"{file}, line " in str(error)
    assert refused > 100


def test_the_published_schema_is_current_and_agrees_with_the_reader():
    schema = json.loads((DOCS / "suite.schema.json").read_text())
    assert schema == suite_schema(), "run `make docs`"
    validator = jsonschema.Draft7Validator(schema)
    for text in [EXAMPLE, *(file.read_text() for file in built_in_suites().values())]:
        validator.validate(yaml.safe_load(text))
    for line in ("bach_size: 4", "steps: 0", "precision: fp4", "matrix: {sweeps: [1]}"):
        assert not validator.is_valid(yaml.safe_load(RUN + line))


@pytest.mark.parametrize("name", built_in_suites())
def test_each_built_in_run_s_command_asks_for_that_run(name):
    for entry in read_suite(name, SuiteOverrides()).entries:
        spec = entry.spec
        words = shlex.split(command_for(spec.benchmark, spec.to_record()))
        assert make_spec(spec.benchmark, app.parse_args(words[1:])[1].kwargs) == spec
        assert bool(entry.lacks_data) == bool(getattr(spec, "data", None))


def test_a_run_s_key_follows_its_variables_but_not_its_secrets(suite_file):
    def key(variables):
        file = suite_file(RUN + f"env: {{{variables}}}")
        return read_suite(str(file), SuiteOverrides()).entries[0].key

    assert key("BATCH: 1, HF_TOKEN: a") == key("BATCH: 1, HF_TOKEN: b")
    assert key("BATCH: 1, HF_TOKEN: a") != key("BATCH: 2, HF_TOKEN: a")


@pytest.mark.parametrize(("visible", "is_skipped"), [("a", True), ("b", False), ("0,1", True)])
def test_a_run_is_skipped_on_gpus_with_too_little_memory(visible, is_skipped):
    cards = [{"uuid": "a", "memory": 24 * 2**30}, {"uuid": "b", "memory": 80 * 2**30}]
    target = SimpleNamespace(
        error=None,
        machine=Machine.of({"gpus": cards}),
        software=Software(environment={"CUDA_VISIBLE_DEVICES": visible}),
    )
    reason = _unmet(make_spec("train", {}), "torch", Conditions(gpu_memory=38), target)
    assert reason == ("It needs GPUs of 38 GiB, and one here has 24.0." if is_skipped else None)
