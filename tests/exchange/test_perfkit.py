"""PerfKit Benchmarker's files, out and in."""

import csv
import json
import random

import pytest

from trainmark import Result, UsageError
from trainmark.store import Store

ON_GPUS = {
    "gpu_type": "v100",
    "num_gpus": "2",
    "gpu_memory_clock": "877",
    "gpu_graphics_clock": "1312",
    "gpu_autoboost": "False",
    "nvidia_driver_version": "570.10",
    "peer_to_peer_gpu_topology": "Y N;Y Y",
    "cuda_toolkit_version": "12.8",
    "vm_name": "box",
    "cloud": "Static",
    "commit": "abc",
}


@pytest.fixture
def exported(run):
    """Each sample by its metric, with its labels read as PerfKit reads them."""

    def exported(result):
        lines = run("results", "export", result.id, "--format", "perfkit").out.splitlines()
        samples = {sample["metric"]: sample for sample in map(json.loads, lines)}
        for sample in samples.values():
            pairs = [pair.split(":", 1) for pair in sample["labels"][1:-1].split("|,|")]
            assert pairs == sorted(pairs)
            sample["labels"] = dict(pairs)
        return samples

    return exported


@pytest.fixture
def imported(run, tmp_path):
    def imported(*samples, collapse=True):
        lines = []
        for test, metric, value, unit, facts in samples:
            labels = ",".join(f"|{key}:{item}|" for key, item in facts.items())
            record = {"metric": metric, "value": value, "unit": unit, "timestamp": 1497042023.1}
            record |= {"test": test, "run_uri": "8ecb", "sample_uri": str(len(lines))}
            lines.append(
                json.dumps(record | ({"labels": labels} if collapse else {"metadata": facts}))
            )
        (tmp_path / "pkb.json").write_text("\ufeff" + "\r\n\r\n".join(lines))
        run("import", "pkb.json")
        return json.loads(run("import", "pkb.json", "--json").out)

    return imported


def test_training_has_perfkits_names_and_metadata(stored, exported):
    options = {"framework": "tensorflow", "batch_size": 64, "precision": "fp16", "epochs": 2}
    options |= {"dataset": "imagenet", "layout": "channels_first", "image_size": 224}
    result = stored(options=options, labels={"team": "a|,|model:x", "model": "mine", "value": "1"})
    (sample,) = exported(result).values()
    assert list(sample) == [
        *("metric", "value", "unit", "timestamp", "test", "product_name", "official", "owner"),
        *("run_uri", "sample_uri", "labels"),
    ]
    assert list(sample.values())[:3] == [
        "Training synthetic data",
        result.value("throughput"),
        "images/sec",
    ]
    assert sample["test"] == "tensorflow"
    assert sample["labels"]["command_line"].startswith("trainmark run --batch-size 64")
    expected = ON_GPUS | {
        "model": "resnet50",
        "label_model": "mine",
        "label_value": "1",
        "team": "a¦,¦model:x",
        "num_layers": "50",
        "num_epochs": "2.0",
        "batch_size": "64",
        "precision": "float16",
        "use_nccl": "True",
        "benchmarks_commit_hash": "abc",
        "tensorflow_version": "2.10",
        "forward_only": "False",
        "data_name": "imagenet",
        "use_local_data": "False",
        "variable_update": "replicated",
        "local_parameter_device": "gpu",
        "device": "gpu",
        "data_format": "NCHW",
        "image_shape": "3,224,224",
        "distortions": "False",
        "distributed": "False",
        "vm_count": "1",
    }
    assert {key: sample["labels"].get(key) for key in expected} == expected


def test_mxnet_counts_samples_and_the_batch_of_all_devices(stored, exported):
    (sample,) = exported(stored(options={"framework": "mxnet", "batch_size": 32})).values()
    keys = ("batch_size", "key_value_store", "mxnet_version", "use_nccl")
    assert [sample["labels"][key] for key in keys] == ["64", "device", "2.10", "False"]
    assert (sample["test"], sample["unit"]) == ("mxnet", "samples/sec")


def test_perfkits_faults_are_not_copied(stored, exported):
    assert list(exported(stored(options={"data": "/d"}))) == ["Training real data"]
    assert list(exported(stored(options={"forward_only": True}))) == ["Inference synthetic data"]
    assert list(exported(stored(status="invalid", error="Wrong."))) == ["Run Failed"]
    assert list(exported(stored(metrics={"loss": (None, "nats"), "steps": (3, "steps")}))) == [
        "steps"
    ]
    for name, kind in {"NVIDIA L4": "l4", "NVIDIA L40S": "nvidia l40s"}.items():
        (sample,) = exported(stored(machine={"gpus": [{"name": name}]})).values()
        assert sample["labels"]["gpu_type"] == kind


def test_perfkits_csv_has_its_columns_then_the_sorted_metadata(stored, run):
    result = stored(labels={"value": "mine"})
    header, row = csv.reader(run("results", "export", "--format", "perfkit-csv").out.splitlines())
    fixed = "timestamp,test,metric,value,unit,product_name,official,owner,run_uri,sample_uri"
    assert header == fixed.split(",") + sorted(header[10:])
    assert (float(row[3]), row[header.index("num_layers")]) == (result.value("throughput"), "50")


def test_our_export_reads_back_with_equal_values(stored, run, store):
    ours = []
    for framework in ("torch", "mxnet"):
        options = {"framework": framework, "batch_size": 8, "precision": "bf16"}
        ours.append(stored(options=options, labels={"model": "x", "n": "1"}))
    ours.append(stored(status="timeout", error="Too long.", metrics={"loss": (None, "nats")}))
    run("results", "export", "--format", "perfkit", "--output", "pkb.json")
    run("import", "pkb.json")
    assert list(Store(store).results(pytest.fail)) == ours
    back = json.loads(run("import", "pkb.json", "--results", "other", "--json").out)
    for original, read in zip([each.to_dict() for each in ours], back, strict=True):
        for key in ("benchmark", "status", "error", "labels", "started"):
            assert read[key] == original[key]
        known = {name: m for name, m in original["metrics"].items() if m["value"] is not None}
        assert read["metrics"] == known
    for key in ("model", "framework", "batch_size", "precision", "device", "data"):
        assert [read["spec"][key] for read in back[:2]] == [each.spec[key] for each in ours[:2]]
    assert back[0]["software"]["framework_version"] == "2.10"


def test_both_forms_of_labels_give_the_same_runs(imported):
    facts = {"gpu_type": "k80", "gpu_autoboost": None, "num_gpus": 2, "team": "a:b"}
    real = facts | {"model": "vgg16", "data_dir": "/d", "forward_only": True}
    samples = [
        ("tensorflow", "Training synthetic data", 50.5, "images/sec", facts | {"model": "alexnet"}),
        ("tensorflow", "Training synthetic data", 20.0, "images/sec", real),
        ("hpcg", "HPCG Throughput", 202.6, "Gflops", {"problem_size": "256,256,256"}),
        ("hpcg", "End to End Runtime", 100.0, "seconds", {}),
    ]
    synthetic, inference, hpcg = found = imported(*samples)
    assert imported(*samples, collapse=False) == found
    assert len(Store().ids()) == 3
    assert [each["metrics"]["throughput"]["value"] for each in found] == [50.5, 20.0, 202.6]
    assert (synthetic["spec"]["data"], synthetic["spec"]["forward_only"]) == (None, False)
    assert (inference["spec"]["data"], inference["spec"]["forward_only"]) == ("/d", True)
    assert (synthetic["labels"], synthetic["machine"]) == (
        {"team": "a:b"},
        {"gpu": {"name": "k80"}},
    )
    assert (hpcg["benchmark"], hpcg["started"]) == ("hpcg", "2017-06-09T21:00:23.100Z")
    assert hpcg["spec"]["problem_size"] == "256,256,256"
    assert "End to End Runtime" in hpcg["notes"][0]


def test_what_was_imported_is_exported_as_it_came(imported, exported):
    facts = {"batch_size": "64", "num_gpus": "2", "key_value_store": "nccl", "gpu_type": "k80"}
    (result,) = imported(("mxnet", "Training synthetic data", 50.5, "samples/sec", facts))
    assert result["spec"]["batch_size"] == 32
    sample = exported(Result.from_dict(result))["Training synthetic data"]
    assert (sample["value"], sample["unit"]) == (50.5, "samples/sec")
    assert facts.items() <= sample["labels"].items()


def test_iterations_make_one_run_and_equal_workers_one_each(imported):
    name, test = "Host to device bandwidth", "gpu_pcie_bandwidth"
    worker = ("tensorflow", "Training synthetic data", 5.0, "images/sec", {})
    bandwidth, *workers = imported(
        (test, name, 6000.0, "MB/s", {"iteration": 0}),
        (test, name, 12000.0, "MB/s", {"iteration": 1}),
        (test, f"{name}, max", 12000.0, "MB/s", {}),
        worker,
        worker,
    )
    assert bandwidth["metrics"]["throughput"]["value"] == pytest.approx(8000 * 2**20 / 1e9)
    assert bandwidth["metrics"]["host_to_device_max"]["unit"] == "GB/s"
    assert len(workers) == 2


@pytest.mark.parametrize(
    ("sample", "status"),
    [
        (("hpcg", "HPCG Throughput", 0.0, "Gflops", {}), "invalid"),
        (("hpcg", "HPCG Throughput", float("nan"), "Gflops", {}), "invalid"),
        (("gpu_pcie_bandwidth", "Host to device bandwidth", 12.3, "MB/s", {}), "invalid"),
        (("mxnet", "Run Failed", 1.0, "Run Failed", {}), "failed"),
        (("iperf", "Throughput", 940.0, "Mbits/sec", {}), "ok"),
    ],
)
def test_a_doubtful_sample_is_not_ok(imported, run, sample, status):
    (result,) = imported(sample)
    assert result["status"] == status
    for form in ("csv", "perfkit"):
        assert result["id"] in run("results", "export", "--format", form).out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": "fast"}, "line 2 is not"),
        ({"timestamp": 1.5e12}, "not a timestamp in seconds"),
        ({"labels": "a:b"}, "not of the form"),
        ({"metric": "Run Failed", "labels": "|trainmark_status:fine|"}, "fine"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_stored(run, tmp_path, change, message):
    good = {"metric": "a", "value": 1, "unit": "", "timestamp": 1, "test": "t", "labels": ""}
    (tmp_path / "pkb.json").write_text(f"{json.dumps(good)}\n{json.dumps(good | change)}\n")
    with pytest.raises(UsageError, match=message):
        run("import", "pkb.json")
    assert Store().ids() == []


def figures(unit, names):
    rng = random.Random(0)
    return {name: (rng.uniform(1, 900), unit, "higher") for name in ["throughput", *names]}


def spread(*names):
    endings = ("", "_min", "_max", "_mean", "_median", "_stddev")
    return [name + ending for name in names for ending in endings]


HARDWARE = {
    "hpcg": (
        {"size": "32,48,64", "runtime": 30, "threads": 4},
        figures("GFLOP/s", []),
        {"HPCG Throughput": ("throughput", "Gflops")},
        {"problem_size": "32,48,64", "runtime": "30.0", "cpus_per_rank": "4", "total_gpus": "2"},
    ),
    "stencil2d": (
        {"size": 512, "iterations": 5},
        figures("GFLOP/s", spread("throughput_fp64", "throughput_fp32")),
        {
            "Stencil2D DP median": ("throughput_fp64_median", "GFLOPS"),
            "Stencil2D DP stddev": ("throughput_fp64_stddev", "GFLOPS"),
            "Stencil2D SP median": ("throughput_fp32_median", "GFLOPS"),
            "Stencil2D SP stddev": ("throughput_fp32_stddev", "GFLOPS"),
        },
        {"problem_size": "512,512", "num_iterations": "5", "num_processes": "2"},
    ),
    "bandwidth": (
        {"size": 2**26, "iterations": 30},
        figures("GB/s", spread("host_to_device", "device_to_host", "device_to_device")),
        {
            "Host to device bandwidth": ("host_to_device", "MB/s"),
            "Host to device bandwidth, min": ("host_to_device_min", "MB/s"),
            "Device to host bandwidth, max": ("device_to_host_max", "MB/s"),
            "Device to host bandwidth, mean": ("device_to_host_mean", "MB/s"),
            "Device to device bandwidth, stddev": ("device_to_device_stddev", "MB/s"),
        },
        {
            "num_iterations": "30",
            "mode": "quick",
            "device_info": "{'0': 'Tesla V100-SXM2', '1': 'Tesla V100-SXM2'}",
        },
    ),
}


@pytest.mark.parametrize("benchmark", HARDWARE)
def test_hardware_has_perfkits_names_and_reads_back_equal(stored, exported, run, benchmark):
    options, metrics, names, own = HARDWARE[benchmark]
    result = stored(benchmark, options, metrics)
    samples = exported(result)
    assert len(samples) == len(metrics)
    expected = ON_GPUS | own | {"benchmark_version": "1.10", "num_nodes": "1"}
    for theirs, (ours, unit) in names.items():
        sample, scale = samples[theirs], 1e9 / 2**20 if unit == "MB/s" else 1
        assert (sample["value"], sample["unit"]) == (
            pytest.approx(result.value(ours) * scale),
            unit,
        )
        assert sample["test"] == {"bandwidth": "gpu_pcie_bandwidth"}.get(benchmark, benchmark)
        assert {key: sample["labels"].get(key) for key in expected} == expected
        assert sample["labels"]["run_command"].startswith(f"trainmark run {benchmark}")
    run("results", "export", "--format", "perfkit", "--output", "pkb.json")
    (back,) = json.loads(run("import", "pkb.json", "--results", "other", "--json").out)
    assert (back["metrics"], back["labels"]) == (result.to_dict()["metrics"], {})


def test_the_machines_size_is_where_our_own_runs_have_it(imported):
    facts = {"machine_type": "n1-standard-8", "num_cpus": 8, "vm_count": 2}
    (result,) = imported(("tensorflow", "Training synthetic data", 5.0, "images/sec", facts))
    machine, hosts = result["machine"], result["spec"]["hosts_count"]
    assert (machine["instance_type"], machine["usable_cores"], hosts) == ("n1-standard-8", 8, 2)
