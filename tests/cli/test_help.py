"""Short and full help, and what the package and each command load."""

import re
import subprocess
import sys

import pytest

import trainmark
from trainmark.cli.main import COMMANDS
from trainmark.cli.short_help import COMMON_OPTIONS
from trainmark.spec import LISTED_BENCHMARKS, spec_type


def listed_flags(text):
    return set(re.findall(r"^│ (--[a-z0-9-]+)", text, re.MULTILINE))


@pytest.mark.parametrize(
    "command", ["run", *(f"run {b}" for b in LISTED_BENCHMARKS), "watch", "tune"]
)
def test_help_is_short_and_names_the_full_help(invoke, command):
    words = command.split()
    short, full = invoke(*words, "--help"), invoke(*words, "--help-all")
    assert (short.status, full.status) == (0, 0)
    topic = "train" if command == "run" else words[-1]
    common, every = listed_flags(short.out), listed_flags(full.out)
    assert {f"--{name}" for name in COMMON_OPTIONS[topic].split()} <= common < every
    assert len(common) <= 22
    assert short.out.endswith(f" more options, run `trainmark {command} --help-all`.\n")
    assert "more options" not in full.out
    if topic != "tune":
        assert {each.flag for each in spec_type(topic).offered_options()} <= every


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_help_all_which_is_not_logged(invoke, store, command):
    assert invoke(command, "--help-all").status == 0
    assert not store.exists()


def test_help_flags_after_the_separator_are_the_program_s(invoke):
    done = invoke("watch", "--no-monitors", "--", "sh", "-c", "exit 1", "--help-all")
    assert done.status == 3


@pytest.mark.parametrize("command", ["--help", "run --help", "watch --help", "tune --help-all"])
def test_help_loads_no_numpy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "trainmark", *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "numpy" not in done.stderr.split()


def test_every_public_name_resolves():
    assert all(getattr(trainmark, name) for name in trainmark.__all__)
