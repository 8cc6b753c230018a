"""PerfKit Benchmarker's names and units, for writing its files and for reading them."""

from typing import Literal, NamedTuple

PRODUCT = "trainmark"
RUN_FAILED = "Run Failed"
FIXED_KEYS = (
    *("timestamp", "test", "metric", "value", "unit"),
    *("product_name", "official", "owner", "run_uri", "sample_uri"),
)

# A training run's `test` is its framework.
FRAMEWORK_TESTS = {"tensorflow": "tensorflow", "mxnet": "mxnet", "torch": "pytorch", "jax": "jax"}
TESTS = {"bandwidth": "gpu_pcie_bandwidth"}
PRECISIONS = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

# Each unit of PerfKit's as ours, and its size in ours. Its MB is bandwidthTest's, 2**20 bytes.
UNITS = {
    "images/sec": ("images/s", 1.0),
    "samples/sec": ("samples/s", 1.0),
    "tokens/sec": ("tokens/s", 1.0),
    "GFLOPS": ("GFLOP/s", 1.0),
    "Gflops": ("GFLOP/s", 1.0),
    "MB/s": ("GB/s", 2**20 / 1e9),
    "seconds": ("s", 1.0),
}


class Name(NamedTuple):
    benchmark: str
    ours: str
    theirs: str
    unit: str
    better: Literal["higher", "lower"] | None = "higher"


DIRECTIONS = ("host_to_device", "device_to_host", "device_to_device")

NAMES = [
    Name("hpcg", "throughput", "HPCG Throughput", "Gflops"),
    Name("stencil2d", "throughput_fp64", "Stencil2D DP median", "GFLOPS"),
    Name("stencil2d", "throughput_fp32", "Stencil2D SP median", "GFLOPS"),
    Name("stencil2d", "throughput_fp64_stddev", "Stencil2D DP stddev", "GFLOPS", None),
    Name("stencil2d", "throughput_fp32_stddev", "Stencil2D SP stddev", "GFLOPS", None),
    *(
        Name(
            "bandwidth",
            direction + (part and f"_{part}"),
            f"{direction.replace('_', ' ').capitalize()} bandwidth" + (part and f", {part}"),
            "MB/s",
            None if part == "stddev" else "higher",
        )
        for direction in DIRECTIONS
        for part in ("", "min", "max", "mean", "stddev")
    ),
]


def _keys(section: str, same: str, **renamed: str) -> dict[str, tuple[str, str]]:
    names = {key: key for key in same.split()} | renamed
    return {theirs: (section, ours) for theirs, ours in names.items()}


# Each metadata key's section and name in a Result. Any other key is a label.
METADATA_KEYS = (
    _keys(
        "spec",
        """model batch_size forward_only precision device distortions use_local_data use_nccl
        variable_update local_parameter_device data_format distributed image_shape key_value_store
        problem_size num_processes mode range_start range_stop range_step runtime cpus_per_rank
        total_gpus transfer_size memory gpu_memory_clock gpu_graphics_clock""",
        data_name="dataset",
        data_dir="data",
        num_epochs="epochs",
        num_layers="layers",
        num_iterations="iterations",
        num_gpus="devices",
        num_nodes="hosts_count",
    )
    | _keys(
        "machine",
        """cloud zone vm_count gpu_type gpu_autoboost gpu_autoboost_default device_info
        peer_to_peer_gpu_topology""",
        machine_type="instance_type",
        vm_name="hostname",
        nvidia_driver_version="gpu_driver",
    )
    | _keys(
        "software",
        """commit benchmarks_commit_hash benchmark_version perfkitbenchmarker_version
        cnn_benchmarks_branch tensorflow_cpu_pip_package tensorflow_gpu_pip_package""",
        cuda_toolkit_version="cuda",
        trainmark_version="trainmark",
    )
    | _keys("settings", "command_line run_command run_as_root cuda_toolkit_home")
)
