"""Hidden values stay out of everything that is stored or published."""

import os
import random
import stat
import sys

import pytest
from support import cli, module_with

from trainmark.core.events import Output
from trainmark.core.secrets import Redactor, digest_of, hidden_arguments, is_secret, masked_command
from trainmark.runner.recorder import Recorder
from trainmark.spec import make_spec
from trainmark.spec.plan import Plan
from trainmark.store import Store

SECRET = "s3cr3t/Value+9"


def files_with(text, folder):
    return [f.name for f in folder.rglob("*") if f.is_file() and text.encode() in f.read_bytes()]


def test_a_secret_in_an_exception_reaches_no_file(model_file, gates, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_file(module_with("raise KeyError(f'bad login {os.environ[\"MY_TOKEN\"]}')"))
    files = ["--gates", gates, "--junit", "gates.xml", "--markdown", "gates.md"]
    done = cli("run", "--model", model, "--env", f"MY_TOKEN={SECRET}", "--json", *files)
    assert (done.returncode, "bad login <hidden>" in done.stdout) == (3, True)
    assert cli("report", "--output", "report.md").returncode == 0
    assert (files_with("s3cr3t", tmp_path), "s3cr3t" in done.stdout + done.stderr) == ([], False)


def test_a_watched_program_s_stored_output_is_private_and_redacted(store):
    script = 'echo "$HF_TOKEN $1 $DATABASE rate $RATE"'
    flags = ["--env", "DATABASE=db-of-our-customer", "--env", "RATE=1000", "--label", f"a={SECRET}"]
    program = ["sh", "-c", script, "--password", SECRET]
    done = cli("watch", *flags, "--", *program, env=os.environ | {"HF_TOKEN": "inherited-secret"})
    assert done.stdout == f"inherited-secret {SECRET} db-of-our-customer rate 1000\n"
    (log,) = store.glob("*/worker-0.log")
    assert log.read_text() == "<hidden> <hidden> <hidden> rate 1000\n"
    assert (stat.S_IMODE(log.stat().st_mode), files_with("s3cr3t", store)) == (0o600, [])


@pytest.mark.parametrize("seed", range(20))
def test_a_secret_that_arrives_in_pieces_is_still_removed(seed):
    spec = make_spec("watch", {"command": ["true"], "env": {"MY_TOKEN": SECRET}})
    recorder, chance = Recorder(spec, Plan.for_spec(spec), Store()), random.Random(seed)
    data = f"\xe9 {SECRET}\r{SECRET}\nend {SECRET}".encode() + b"\xff"
    while data:
        cut = chance.randint(1, 9)
        recorder.record(Output("stdout", os.fsdecode(data[:cut])))
        data = data[cut:]
    recorder.finish()
    expected = "\xe9 <hidden>\r<hidden>\nend <hidden>".encode() + b"\xff"
    assert (recorder.folder.path / "worker-0.log").read_bytes() == expected


@pytest.mark.parametrize(
    ("name", "value", "text", "expected"),
    [
        ("TOKEN", "a/b c", "GET /?a%2Fb%20c", "GET /?<hidden>"),
        ("TOKEN", "back\\slash", repr("back\\slash"), "'<hidden>'"),
        ("DB", "postgres://me:hunter2@db", "password hunter2 failed", "password <hidden> failed"),
        ("SSH_KEY", "first line\nsecond line", "cannot parse second line", "cannot parse <hidden>"),
        ("PASSWORD", "abc", "abc abcdef", "<hidden> abcdef"),
        ("USE_AUTH", "1", "step 1", "step 1"),
        ("--sort-key", "length", "length 5", "length 5"),
    ],
)
def test_a_value_is_removed_however_a_message_spells_it(name, value, text, expected):
    assert Redactor([(name, value)], {}).text(text) == expected


def test_which_values_are_secrets():
    secrets = ["--api-key", "--key", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "--password", "DB_PWD"]
    others = ["--sort-key", "--eos-token", "--bucket-key", "MAX_TOKENS", "TOKENIZER", "RATE"]
    assert [name for name in secrets + others if is_secret(name, "value")] == secrets
    assert is_secret("--bucket-key", "9fK2mQ7xLp0Zr4Tw")


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "export MY_TOKEN=sekrit; echo $MY_TOKEN"],
        ["sh", "-c", 'MY_TOKEN=x train --token "sekrit"'],
        ["get", "https://me:sekrit@example.invalid/d"],
        ["get", "https://example.invalid/d?se=2027&sig=sekrit"],
        ["train", "--db-pass", "sekrit"],
    ],
)
def test_what_a_command_hides_leaves_its_log_too_and_has_no_digest(command):
    hidden = hidden_arguments(command)
    assert "sekrit" not in " ".join(masked_command(command))
    assert (Redactor(hidden, {}).text("got sekrit"), digest_of(hidden)) == ("got <hidden>", None)


@pytest.mark.parametrize("value", ["/9fK2mQ7xLp0Zr4Tw", "sekrit", "horsebattery"])
def test_an_inherited_secret_may_be_short_or_begin_with_a_slash(value):
    redactor = Redactor([], {"DB_PASS": value, "PWD": "/gone/away", "MY_CREDENTIALS": "/dev/null"})
    assert redactor.text(f"{value} /gone/away /dev/null") == "<hidden> /gone/away /dev/null"


@pytest.mark.parametrize(
    "command",
    [
        "train|TOKEN_BUDGET={}",
        "train|--max-token|{}",
        "train|https://example.invalid/d?split={}",
        "sh|-c|MY_TOKEN=x train --batch {}",
    ],
)
def test_hidden_values_that_choose_the_work_tell_runs_apart(command):
    first, second = (command.format(value).split("|") for value in (4096, 8192))
    identity = [(masked_command(c), digest_of(hidden_arguments(c))) for c in (first, second)]
    assert identity[0] != identity[1]


def test_a_block_inside_a_watched_program_hides_what_the_outer_run_does(tmp_path, store):
    (script := tmp_path / "a.py").write_text(
        "import os, sys, trainmark\n"
        "with trainmark.monitor(no_monitors=True):\n"
        "    raise ValueError(sys.argv[2] + os.environ['DATABASE'])\n"
    )
    label = "repo=https://ci:s3cr3t-label@example.invalid/r.git"
    flags = ["--env", "DATABASE=s3cr3t-database", "--label", label]
    assert cli("watch", *flags, "--", sys.executable, script, "--token", SECRET).returncode == 3
    assert (len(Store().ids()), files_with("s3cr3t", store)) == (2, [])
