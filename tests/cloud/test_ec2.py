"""--ec2 and `trainmark cloud`, against moto and a stand-in for ssh."""

import json
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from datetime import datetime
from functools import partial
from signal import SIGHUP

import pytest
import yaml

from trainmark import UsageError
from trainmark.core.errors import RunError
from trainmark.launchers.ec2 import provisioning
from trainmark.launchers.ec2.inventory import find_instance_groups, known_regions
from trainmark.runner import check_before_launch
from trainmark.runner.cloud import provisioned, sharing_instances
from trainmark.spec import make_spec

pytestmark = pytest.mark.usefixtures("ssh")


@pytest.fixture
def rented(ami):
    def rented(**options):
        usual = {"ec2": "c5.large", "ami": ami, "ssh_from": "203.0.113.7"}
        check_before_launch(spec := make_spec("train", usual | options))
        return provisioned(spec, lambda event: None)

    return rented


def alive(ec2):
    """Asked of moto itself, and not by our tags."""
    instances = [i for r in ec2.describe_instances()["Reservations"] for i in r["Instances"]]
    groups = ec2.describe_security_groups()["SecurityGroups"]
    return [i["InstanceId"] for i in instances if i["State"]["Name"] != "terminated"] + [
        group["GroupId"] for group in groups if group["GroupName"] != "default"
    ]


@pytest.mark.parametrize("keep", [False, True])
def test_checkpoints_that_would_be_deleted_are_refused_before_any_cost(rented, account, keep):
    with pytest.raises(UsageError, match="Drop --checkpoint-dir"):
        rented(checkpoint_dir="saved", keep=keep)
    assert not account.sent("RunInstances")


def test_instances_are_tagged_closed_to_others_and_removed(rented, ec2, account, ami):
    with rented(count=2, spot=True, ssh_from="203.0.113.0/24, 198.51.100.7") as (placed, facts):
        (instance_group,) = find_instance_groups(ec2)
        assert sorted(placed.hosts) == ["127.0.0.1", "127.0.0.2"]
        (group,) = ec2.describe_security_groups(GroupIds=list(instance_group.groups))[
            "SecurityGroups"
        ]
    rules = {rule["IpProtocol"]: rule for rule in group["IpPermissions"]}
    assert len(group["IpPermissions"]) == 2
    assert (rules["tcp"]["FromPort"], rules["tcp"]["ToPort"]) == (22, 22)
    assert {r["CidrIp"] for r in rules["tcp"]["IpRanges"]} == {"203.0.113.0/24", "198.51.100.7/32"}
    assert [pair["GroupId"] for pair in rules["-1"]["UserIdGroupPairs"]] == [group["GroupId"]]
    assert not rules["-1"]["IpRanges"]
    facts = dict(facts.machine)
    assert facts.pop("zone").startswith("eu-west-1")
    assert facts == {
        "cloud": "AWS",
        "region": "eu-west-1",
        "instance_type": "c5.large",
        "ami": ami,
        "spot": True,
    }
    (request,) = account.sent("RunInstances")
    assert request["InstanceMarketOptions"] == {"MarketType": "spot"}
    (disk,) = request["BlockDeviceMappings"]
    assert disk["Ebs"]["DeleteOnTermination"]
    assert disk["Ebs"]["VolumeSize"] > 50
    assert "User=ubuntu" in placed.ssh_options
    assert (alive(ec2), known_regions()) == ([], set())


def test_each_instance_ends_itself_at_the_limit_after_a_restart_too(rented, account, tmp_path):
    with rented(ec2_minutes=30, keep=True):
        (request,) = account.sent("RunInstances")
    assert request["InstanceInitiatedShutdownBehavior"] == "terminate"
    (script,) = yaml.safe_load(request["UserData"])["write_files"]
    assert "/per-boot/" in script["path"]
    for later, expected in ((60, "+29"), (20 * 60, "+10"), (3600, "+0")):
        tags = {tag["Key"]: tag["Value"] for tag in request["TagSpecifications"][0]["Tags"]}
        start = datetime.fromisoformat(tags["trainmark:expires"]).timestamp() - 30 * 60
        assert start == pytest.approx(time.time(), abs=120)
        stand_ins = f'date() {{ echo {start + later:.0f}; }}\nshutdown() {{ echo "$@"; }}\n'
        command = [shutil.which("sh"), "-c", stand_ins + script["content"]]
        said = subprocess.check_output(command, env={"PATH": str(tmp_path)}, text=True)
        assert said == f"-P {expected}\n"


@pytest.mark.parametrize(
    ("operation", "fault", "raised"),
    [
        ("AuthorizeSecurityGroupIngress", (403, "UnauthorizedOperation"), UsageError),
        ("RunInstances", (500, "InsufficientInstanceCapacity"), RunError),
        ("DescribeInstances", KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_start_that_fails_leaves_nothing_even_with_keep(
    rented, ec2, account, operation, fault, raised
):
    account.faults[operation] = [fault]
    keep = operation != "DescribeInstances"  # which would meet the fault before starting anything
    with pytest.raises(raised), rented(keep=keep):
        pytest.fail("it started")
    assert account.sent("CreateSecurityGroup")
    assert (alive(ec2), known_regions()) == ([], set())


def test_after_a_hang_up_the_group_goes_once_its_instances_have(rented, ec2, account, request):
    request.addfinalizer(partial(signal.signal, SIGHUP, signal.signal(SIGHUP, signal.SIG_DFL)))
    account.faults["DeleteSecurityGroup"] = [(400, "DependencyViolation")] * 2
    with pytest.raises(KeyboardInterrupt), rented():
        signal.getsignal(SIGHUP)(SIGHUP, None)  # a real one, if unhandled, would end pytest
    assert (alive(ec2), signal.getsignal(SIGHUP)) == ([], signal.SIG_DFL)


def test_instances_go_even_when_the_terminal_has(ami, ec2, account):
    def tell(text):
        if account.sent("RunInstances"):
            raise BrokenPipeError

    account.faults["DescribeInstances"] = [KeyboardInterrupt()]
    with pytest.raises(BrokenPipeError):
        provisioning.provision(
            make_spec("train", {"ec2": "c5.large", "ami": ami, "ssh_from": "203.0.113.7"}), tell
        )
    assert alive(ec2) == []


def test_instances_that_cannot_be_reached_are_named_and_removed(rented, ec2, ssh, monkeypatch):
    ssh.write_text("Connection timed out")
    monkeypatch.setattr(provisioning, "READY_SECONDS", 0)
    with pytest.raises(RunError, match=r"timed out\nIs your address in --ssh-from 203"), rented():
        pytest.fail("it started")
    assert alive(ec2) == []


def test_a_removal_that_fails_spares_no_other_and_says_what_to_run(rented, ec2, account):
    def use_two():
        with sharing_instances(), rented(), rented(ec2="c5.xlarge"):
            account.faults["TerminateInstances"] = [(503, "Unavailable")]

    with pytest.raises(RunError, match=r"trainmark cloud down \w+ --region eu-west-1"):
        use_two()
    assert len(find_instance_groups(ec2)) == 1


def test_specs_with_equal_cloud_options_share_instances(rented, ec2, account):
    with sharing_instances():
        with rented(model="lenet") as (first, _):
            pass
        with sharing_instances(), rented(model="alexnet") as (second, _):
            pass
        with rented(count=2) as (third, _):
            assert first.hosts == second.hosts != third.hosts
        assert len(alive(ec2)) == 5
        ec2.terminate_instances(InstanceIds=[i for i in alive(ec2) if i.startswith("i-")])
        with pytest.raises(RunError, match="time limit"), rented():
            pytest.fail("it ran on other instances")
    assert (len(account.sent("RunInstances")), alive(ec2)) == (2, [])


def test_kept_instances_serve_later_commands_until_down(rented, ec2, ami, trainmark_cli):
    theirs = ec2.run_instances(ImageId=ami, MinCount=1, MaxCount=1)["Instances"][0]["InstanceId"]
    with rented(keep=True) as (first, _):
        spec = make_spec("train", {"ec2": "c5.large", "ami": ami, "ssh_from": "203.0.113.7"})
        with pytest.raises(UsageError, match="Another command"):
            provisioning.provision(replace(spec, keep=True), print)
        assert "in use" in trainmark_cli("cloud", "down").err
    with rented(keep=True) as (second, _):
        assert (second.hosts, second.ssh_options) == (first.hosts, first.ssh_options)
    (listed,) = json.loads(trainmark_cli("cloud", "list", "--json").out)
    assert (listed["id"], listed["kept"], listed["in_use"]) == (first.instance_group, True, False)
    assert "c5.large" in trainmark_cli("cloud", "list").out
    with pytest.raises(UsageError, match="There is no"):
        trainmark_cli("cloud", "down", theirs)
    assert json.loads(trainmark_cli("cloud", "down", "--json").out) == [listed]
    assert alive(ec2) == [theirs]
    ec2.terminate_instances(InstanceIds=[theirs])


def test_down_leaves_a_colleagues_unless_told(ec2, ami, trainmark_cli):
    tags = [{"Key": "trainmark:id", "Value": "0" * 12}, {"Key": "trainmark:owner", "Value": "b@c"}]
    tagging = [{"ResourceType": "instance", "Tags": tags}]
    ec2.run_instances(ImageId=ami, MinCount=1, MaxCount=1, TagSpecifications=tagging)
    assert "which is b@c's" in trainmark_cli("cloud", "down").err
    assert alive(ec2)
    trainmark_cli("cloud", "down", "--all")
    assert not alive(ec2)


def test_the_default_image_suits_the_type_and_gets_a_framework(rented, ec2, account, monkeypatch):
    for name in ("_UBUNTU", "_WITH_DRIVER"):  # moto lets nobody write under /aws
        monkeypatch.setattr(provisioning, name, f"/test/{name}/{{}}")
    for kind, name in (("c6g.large", "_UBUNTU/arm64"), ("g5.xlarge", "_WITH_DRIVER/x86_64")):
        ami = ec2.register_image(Name=kind, RootDeviceName="/dev/sda1")["ImageId"]
        account.client("ssm").put_parameter(Name=f"/test/{name}", Value=ami, Type="String")
        with rented(ec2=kind, ami=None) as (placed, facts):
            assert (facts.machine["ami"], bool(placed.paths.requirements)) == (ami, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ssh_from": ()}, "needs --ssh-from"),
        ({"ssh_from": "203.0.113.7/8"}, "host bits"),
        ({"host": "a"}, "--host cannot apply"),
        ({"ec2": None}, "needs --ec2"),
        ({"ec2": "large"}, "such as g6.xlarge"),
        ({"count": 2, "framework": "jax"}, "needs --framework torch"),
        ({"model": "resnet5"}, "resnet50"),
        ({"model": "absent.py:build"}, "absent.py does not exist"),
        ({"ami": None, "image": "pytorch/pytorch"}, "needs an --ami with Docker"),
        ({"ami": "ami-00000000"}, "ami-00000000"),
        ({"subnet": "subnet-00000000"}, "subnet-00000000"),
        ({"upload": "s3://absent"}, "NoSuchBucket"),
    ],
)
def test_mistakes_cost_nothing(rented, account, options, message):
    with pytest.raises(UsageError, match=message), rented(**options):
        pytest.fail("it started")
    assert not account.sent("RunInstances")
