"""What may be recorded of an environment: named variables alone, and no credentials."""

import re
from collections.abc import Mapping, Sequence

HIDDEN = "<hidden>"

RECORDED_VARIABLES = frozenset(
    """
    ATEN_CPU_CAPABILITY CUBLAS_WORKSPACE_CONFIG CUDA_DEVICE_ORDER CUDA_LAUNCH_BLOCKING
    CUDA_MODULE_LOADING CUDA_VISIBLE_DEVICES DNNL_DEFAULT_FPMATH_MODE DNNL_MAX_CPU_ISA
    GLIBC_TUNABLES GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME
    GOMP_CPU_AFFINITY GOMP_SPINCOUNT HIP_VISIBLE_DEVICES JAX_PLATFORMS KMP_AFFINITY
    KMP_BLOCKTIME LD_PRELOAD MALLOC_ARENA_MAX MALLOC_CONF MALLOC_MMAP_MAX_ MALLOC_MMAP_THRESHOLD_
    MALLOC_TOP_PAD_ MALLOC_TRIM_THRESHOLD_ MKL_NUM_THREADS MXNET_CUDA_ALLOW_TENSOR_CORE
    MXNET_CUDNN_AUTOTUNE_DEFAULT MXNET_ENGINE_TYPE MXNET_MKLDNN_ENABLED NCCL_ALGO NCCL_DEBUG
    NCCL_IB_DISABLE NCCL_P2P_DISABLE NCCL_PROTO NPROC NVIDIA_TF32_OVERRIDE OMP_NUM_THREADS
    OMP_PLACES OMP_PROC_BIND OMP_WAIT_POLICY ONEDNN_DEFAULT_FPMATH_MODE ONEDNN_MAX_CPU_ISA
    OPENBLAS_NUM_THREADS PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF TF_CUDNN_USE_AUTOTUNE
    TF_ENABLE_ONEDNN_OPTS TF_GPU_THREAD_MODE TF_NUM_INTEROP_THREADS TF_NUM_INTRAOP_THREADS
    TF_XLA_FLAGS TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TORCHDYNAMO_DISABLE
    TORCHINDUCTOR_FORCE_DISABLE_CACHES XLA_FLAGS
    XLA_PYTHON_CLIENT_MEM_FRACTION XLA_PYTHON_CLIENT_PREALLOCATE
    """.split()  # noqa: SIM905
)


def recorded(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in sorted(RECORDED_VARIABLES & environment.keys())}


def masked(environment: Mapping[str, str]) -> dict[str, str]:
    """Every name, but only the values on the list."""
    return dict.fromkeys(environment, HIDDEN) | recorded(environment)


def without_credentials(text: str) -> str:
    """Hide the user, password and query of any URL."""
    text = re.sub(r"(?<=://)[^/\s]+(?=@)", HIDDEN, text)
    return re.sub(r"(://[^\s?]+\?)\S+", rf"\1{HIDDEN}", text)


_RECORDED_SSH_OPTIONS = frozenset(
    """
    addressfamily batchmode certificatefile compression connecttimeout controlmaster controlpath
    controlpersist globalknownhostsfile hostkeyalias hostname identitiesonly identityagent
    identityfile loglevel port proxyjump serveralivecountmax serveraliveinterval
    stricthostkeychecking user userknownhostsfile
    """.split()  # noqa: SIM905
)


def masked_ssh_option(option: str) -> str:
    """Its name, but only a value on the list: a ProxyCommand or a SetEnv may hold anything."""
    name, _, value = option.partition("=")
    is_safe = name.lower() in _RECORDED_SSH_OPTIONS and not re.search(r":.*@", value)
    return option if is_safe else f"{name}={HIDDEN}"


def masked_engine_options(options: Sequence[str]) -> list[str]:
    """Variables lose their values, as those of --env do."""
    assignment = re.compile(r"^((?:--env[= ]|-e[= ]?)?[A-Za-z_]\w*=).*", re.S)
    return masked_command([assignment.sub(rf"\1{HIDDEN}", option) for option in options])


_SECRET_WORDS = r"(?:token|secret|passw(?:or)?d|passphrase|cred(?:entials?|s)|apikey|authorization)"
_SHORT_WORDS = r"(?<![a-z])(?:key|auth|pass|pwd?|pat|cookie)"
# `--hf-token` and `AWS_SECRET_ACCESS_KEY`, but not `--max-tokens` or `--tokenizer`.
_SECRET_NAME = rf"(?:{_SECRET_WORDS}|{_SHORT_WORDS}|(?-i:Key))(?:[-_.](?:id|value))?"
_VALUE = r"""(?:"[^"]*"|'[^']*'|(?:(?:bearer|basic|token)\s+)?\S+)"""
_NAMED_VALUE = re.compile(rf"""({_SECRET_NAME}["']?\s*[=:]\s*){_VALUE}""", re.I)
_WHOLE_ASSIGNMENT = re.compile(rf"^([\w.+-]*?{_SECRET_NAME}=).+", re.I | re.S)
_FLAG = re.compile(rf"-[\w.-]*?{_SECRET_NAME}", re.I)
_FLAG_IN_A_SCRIPT = re.compile(rf"((?<!\S){_FLAG.pattern}\s+){_VALUE}", re.I)
_KNOWN_SHAPES = re.compile(
    r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AIza|eyJ)[\w.-]{20,}"
    r"|\bA[KS]IA[A-Z0-9]{16}\b|(?<=Bearer )\S+"
)


def masked_command(command: Sequence[str]) -> list[str]:
    """Hide what looks like a secret, by its name or its shape, also inside a shell's script."""
    found = []
    for before, argument in zip(["", *command], command, strict=False):
        text = without_credentials(argument)
        for pattern in (_WHOLE_ASSIGNMENT, _NAMED_VALUE, _FLAG_IN_A_SCRIPT):
            text = pattern.sub(rf"\1{HIDDEN}", text)
        follows_flag = _FLAG.fullmatch(before) and not argument.startswith("--")
        found.append(HIDDEN if follows_flag else _KNOWN_SHAPES.sub(HIDDEN, text))
    return found
