"""The parts of targets that need no server."""

import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from trainmark import Metric, UsageError
from trainmark.agent import protocol, rendezvous, staging
from trainmark.agent.bundles import Platform
from trainmark.core.events import Price, of_type
from trainmark.launchers import ssh
from trainmark.results.finalize import _cost
from trainmark.runner import Runner
from trainmark.runner.recorder import Recorder
from trainmark.spec import make_spec
from trainmark.spec.plan import Paths, Plan


@pytest.mark.parametrize(
    ("benchmark", "options", "message"),
    [
        ("train", {"host": "-oProxyCommand=x"}, "expected .USER@.HOST"),
        ("train", {"host": "ssh://me:hunter2@a"}, "no password"),
        ("train", {"host": "a:22"}, "ssh://"),
        ("train", {"host": "a,b"}, "Repeat"),
        ("train", {"host": ["a", "a"]}, "twice"),
        ("train", {"host": [f"h{n}" for n in range(129)]}, "at most 128"),
        ("train", {"host": "a", "ssh_option": "-i hunter2"}, "Key=Value"),
        ("train", {"image": "me:hunter2@example.org/x"}, "docker login"),
        ("train", {"image": "--privileged"}, "expected"),
        ("train", {"each": True}, "needs --host or --ec2"),
        ("train", {"engine": "podman"}, "needs --image"),
        ("train", {"host": ["a", "b"], "framework": "jax"}, "Use --each"),
        ("train", {"host": ["a", "b"], "hosts_count": 3}, "drop --hosts-count"),
        ("train", {"host": ["a", "b"], "each": True, "trace": "t"}, "every host would write"),
        ("watch", {"host": ["a", "b"], "command": ["x"]}, "Add --each"),
    ],
)
def test_bad_targets_are_refused(benchmark, options, message):
    with pytest.raises(UsageError, match=message) as error:
        make_spec(benchmark, options)
    assert "hunter2" not in str(error.value)


def test_good_targets_are_taken():
    hosts = ["a", "me@a.example", "me@corp@b", "::1", "ssh://me@[::1]:2222", "ssh://10.0.0.1:22"]
    assert make_spec("allreduce", {"host": hosts, "devices": 1}).hosts_count == len(hosts)
    cloud = {"ec2": "c7i.large", "ssh_from": "203.0.113.7"}
    rented = make_spec("train", cloud | {"each": True, "ssh_option": "Port 22"})
    assert rented.ssh_option == ("Port=22",)
    assert make_spec("train", {"host": hosts, "each": True}).hosts_count == 1


def test_options_keep_their_secrets_out_of_results():
    options = ["Port=22", "ProxyCommand=sshpass -p hunter2 ssh j", "ProxyJump=me:hunter2@j"]
    flags = ["--cpus=4", "--env=A=hunter2", "-e", "B=hunter2", "-eC=hunter2", "--creds=me:hunter2"]
    spec = make_spec(
        "train", {"host": "a", "ssh_option": options, "image": "x", "engine_option": flags}
    )
    record = spec.to_record()
    assert "hunter2" not in json.dumps(record)
    assert (record["ssh_option"][0], record["engine_option"][0]) == ("Port=22", "--cpus=4")
    assert "hunter2" not in ssh.explain_stderr("sh: sshpass -p hunter2 ssh j: not found", options)


def test_lines_survive_any_chatter_between_their_pieces(tmp_path):
    rng = random.Random(0)
    sizes = [1, *range(4080, 4090), *(rng.randrange(1, 20_000) for _ in range(30))]
    lines = [rng.randbytes(size).hex()[:size] for size in sizes]
    with (tmp_path / "out").open("wb") as file:
        for line in lines:
            protocol.Channel(file.fileno()).write(line + "\n")
    pieces = (tmp_path / "out").read_bytes().splitlines(keepends=True)
    heard = b"".join(rng.randbytes(rng.randrange(300)) + piece for piece in pieces)
    found = protocol.marked_lines(line + b"\n" for line in heard.split(b"\n"))
    assert [line.decode() for line in found] == lines


def test_a_package_is_sent_only_where_it_runs():
    tag = "cp36-abi3-manylinux_2_28_x86_64"
    assert Platform("linux", "x86_64", "2.31").runs(tag)
    assert not Platform("linux", "x86_64", "2.31").runs("cp311-cp311-manylinux_2_17_x86_64")
    others = {
        "aarch64-manylinux_2_28": Platform("linux", "aarch64", "2.35"),
        "x86_64-manylinux_2_17": Platform("linux", "x86_64", "2.26"),
        "x86_64-unknown-linux-musl": Platform("linux", "x86_64", None),
        "aarch64-apple-darwin": Platform("darwin", "arm64", None),
    }
    for name, platform in others.items():
        assert platform.for_uv == name
        assert platform.runs("py3-none-any")
        assert not platform.runs(tag)


def test_a_model_takes_only_the_neighbours_that_it_imports(tmp_path, monkeypatch):
    (tmp_path / "nets").mkdir()
    files = {
        "model.py": "\ufeffimport torch\r\ndef build():\r\n    from nets.small import net\r\n",
        "nets/small.py": "import helper",
        "helper.py": "import model; this is no Python",
    }
    for name, text in (files | {"private.py": ""}).items():
        (tmp_path / name).write_text(text)
    assert staging.with_local_imports(tmp_path / "model.py") == {tmp_path / name for name in files}
    monkeypatch.setattr(staging, "MAX_BYTES", 50)
    for name, message in (("model", "exceed"), ("absent", "does not exist")):
        with pytest.raises(UsageError, match=message):
            staging.Staging(Paths(model=f"{tmp_path}/{name}.py:build"))


def test_private_addresses_come_first(monkeypatch):
    own = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "out": "3.5.0.1", "in": "172.31.0.5"}
    entries = {n: [SimpleNamespace(family=socket.AF_INET, address=a)] for n, a in own.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: entries)
    monkeypatch.setattr("psutil.net_if_stats", lambda: dict.fromkeys(own, SimpleNamespace(isup=1)))
    monkeypatch.setenv("SSH_CONNECTION", "198.51.100.1 50000 172.31.0.5 22")
    assert rendezvous.local_addresses() == ["172.31.0.5", "172.17.0.1", "127.0.0.1", "3.5.0.1"]


def test_hosts_meet_at_the_first_address_that_all_reach_and_its_port_is_held(monkeypatch):
    monkeypatch.setattr(rendezvous, "local_addresses", lambda: ["127.0.0.2", "127.0.0.1"])
    answers = rendezvous._is_reachable
    monkeypatch.setattr(
        rendezvous, "_is_reachable", lambda a, *r: a != "127.0.0.2" and answers(a, *r)
    )
    said, everyone = [None, None], threading.Barrier(2, timeout=30)

    def take_part(rank):
        def exchange(value):
            said[rank] = value
            everyone.wait()
            heard = list(said)
            everyone.wait()
            return heard

        plan = Plan(hosts=("a", "b"), hosts_count=2, host_rank=rank)
        with rendezvous.agreed_rendezvous(plan, exchange) as address:
            if rank == 0:
                host, port = address.split(":")
                with socket.socket() as other, pytest.raises(OSError, match="in use"):
                    other.bind((host, int(port)))
                socket.create_server((host, int(port))).close()  # as the worker will
            return address

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(take_part, [0, 1])
    assert first == second
    assert first.startswith("127.0.0.1:")


def test_cost_follows_the_rate():
    def cost(unit="images/s", is_valid=True):
        rate = Metric(100, unit, "higher", 80, 125, "within_run")
        return _cost(rate, Price(3.6), is_valid).get("cost_per_million_samples")

    assert cost() == Metric(10, "per million images", "lower", 8, 12.5, "within_run")
    assert cost(is_valid=False).value is None
    assert cost("GB/s") is None


def test_tasks_that_share_a_machine_pay_for_it_once():
    spec = make_spec("train", {"price_per_hour": 3.6})
    recorder = Recorder(spec, Plan(hosts_count=16, local_size=8), None)
    Runner(spec, None)._conclude(recorder)
    assert of_type(Price, recorder.events) == [Price(7.2)]
