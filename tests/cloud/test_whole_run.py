"""A run on moto's instance, which a real sshd on loopback plays."""

import json
import signal
import sys
from datetime import timedelta

import pytest
import sshd
import yaml

from trainmark import Result
from trainmark.core.errors import RunError
from trainmark.launchers.ec2 import inventory, provisioning
from trainmark.launchers.ec2.inventory import find_instance_groups
from trainmark.spec.command_line import reproducing


@pytest.fixture
def instance(tmp_path, account, monkeypatch):
    """It does what cloud-init would with the user data, but for the keys that are `ignored`."""
    with sshd.serving(tmp_path / "ssh") as hosts:
        (server,), await_ssh = hosts.servers, provisioning._await_ssh
        server.ignored = []

        def boot(instance_group, spec):
            settings = yaml.safe_load(account.sent("RunInstances")[-1]["UserData"])
            (tmp_path / "ssh" / "authorized_keys").write_text(*settings["ssh_authorized_keys"])
            if "ssh_keys" not in server.ignored:  # sshd reads them anew for each connection
                (server.home / "host_key").write_text(settings["ssh_keys"]["ed25519_private"])
                (server.home / "host_key.pub").write_text(settings["ssh_keys"]["ed25519_public"])
            await_ssh(instance_group, spec)

        monkeypatch.setattr(provisioning, "_await_ssh", boot)
        monkeypatch.setattr(provisioning, "READY_SECONDS", 0)
        options = ("HostName=127.0.0.1", f"Port={server.port}", f"User={sshd.USER}")
        server.flags = ["--ec2=c5.large", "--ssh-from=127.0.0.1"]
        server.flags += [f"--ssh-option={each}" for each in options]
        yield server


def test_a_run_is_measured_uploaded_and_leaves_nothing(
    instance, ec2, ami, account, bucket, trainmark_cli, monkeypatch
):
    monkeypatch.setattr(sys, "argv", ["--"])
    s3, flags = account.client("s3"), [f"--ami={ami}", f"--upload=s3://{bucket}/p", "--json"]
    done = trainmark_cli("watch", *instance.flags, *flags, "--", "true")
    assert "Starting 1 × c5.large" in done.err
    result = json.loads(done.out)
    assert (done.status, result["error"]) == (0, None)
    assert (result["machine"]["cloud"], result["machine"]["instance_type"]) == ("AWS", "c5.large")
    assert (
        json.load(s3.get_object(Bucket=bucket, Key=f"p/{result['id']}/result.json")["Body"])
        == result
    )
    make_again = reproducing(Result.from_dict(result))
    assert ("--ec2 c5.large" in make_again, "--host" in make_again) == (True, False)
    assert "PRIVATE KEY" not in done.out + done.err
    assert (find_instance_groups(ec2), inventory.known_regions()) == ([], set())


def test_a_run_ends_in_order_before_the_instance_does(instance, ami, trainmark_cli, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["--"])
    monkeypatch.setattr(provisioning, "_TIME_TO_SAVE", timedelta(minutes=15))
    flags = [*instance.flags, f"--ami={ami}", "--ec2-minutes=15", "--json"]
    result = json.loads(trainmark_cli("watch", *flags, "--", "sleep", "600").out)
    assert (result["status"], result["exit_status"]) == ("timeout", -signal.SIGTERM)
    assert "Raise --ec2-minutes" in result["error"]


def test_a_machine_with_another_host_key_is_refused(instance, ec2, ami, trainmark_cli):
    instance.ignored.append("ssh_keys")
    with pytest.raises(RunError, match="Host key verification failed"):
        trainmark_cli("run", *instance.flags, "--ami", ami, "--ssh-option=StrictHostKeyChecking=no")
    assert find_instance_groups(ec2) == []
