"""What may be recorded of an environment, a command or an output: no credentials."""

import hashlib
import json
import os
import re
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence

HIDDEN = "<hidden>"
# Names the variables that an outer run hides, for a program that uses trainmark itself.
HIDDEN_VARIABLES = "TRAINMARK_HIDDEN_VARIABLES"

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


def for_a_program(variables: Mapping[str, str]) -> dict[str, str]:
    """Those of --env, and the one that keeps them out of runs that the program itself stores."""
    hidden = " ".join(name for name in variables if name not in RECORDED_VARIABLES)
    return {**variables, HIDDEN_VARIABLES: hidden} if hidden else dict(variables)


def masked(environment: Mapping[str, str]) -> dict[str, str]:
    """Every name, but only the values on the list."""
    return dict.fromkeys(environment, HIDDEN) | recorded(environment)


def without_credentials(text: str) -> str:
    """Hide the user, password and query of any URL. A message may name a user of ssh."""
    text = re.sub(r"(?<=://)(?!(?<=\sssh://)[\w.-]+@)[^/\s]+(?=@)", HIDDEN, text)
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


# `--sort-key` and `--eos-token` are hidden like secrets, but their values choose the work.
_ORDINARY_NAME = re.compile(
    r"(?:sort|group|cache|label|text|image|input|target|column|metric|data|split|config|index)"
    r"[-_.]?key$|(?<![a-z])(?:eos|bos|pad|unk|mask|sep|cls|stop|start|end)[-_.]token(?:[-_.]id)?$"
    r"|(?:forward|backward|single|multi|first|second|one|two)[-_.]pass$",
    re.I,
)
_CREDENTIAL_NAME = re.compile(
    rf"{_SECRET_WORDS}(?![a-z])|(?:api|access|private|ssh|licen[sc]e|wandb|account)[-_.]?key"
    rf"|^-*{_SHORT_WORDS}$|(?<![a-z])(?:auth|pass|pwd?|pat|cookie|sig|signature)$",
    re.I,
)
_COUNT_OF_TOKENS = re.compile(
    r"(?<![a-z])(?:max|min|num|n|per|total)[-_.]token|token[-_.](?!id)", re.I
)
_PLAIN_WORD = re.compile(r"[a-z_-]{1,15}|[\d.]{1,6}")
_SWITCH = re.compile(r"\d{0,3}|true|false|yes|no|on|off|none|null", re.I)
_NUMBER = re.compile(r"[\d.,eE+-]+")
# A shorter value that is no secret, as in DEBUG=1, would be found all over a log.
_SHORTEST_ORDINARY_VALUE = 8


def masked_command(command: Sequence[str]) -> list[str]:
    """Hide what looks like a secret, by its name or its shape, also inside a shell's script."""
    return _mask(command)[0]


def hidden_arguments(command: Sequence[str]) -> list[tuple[str, str]]:
    """The names and values that `masked_command` hides for their names, or in URLs."""
    return _mask(command)[1]


def _mask(command: Sequence[str]) -> tuple[list[str], list[tuple[str, str]]]:
    shown, hidden = [], []

    def hide(found: re.Match[str]) -> str:
        name = re.findall(r"[\w.-]+", found.string[: found.end(1)])[-1]
        value = found[0].removeprefix(found[1])
        if is_script and value[0] not in "'\"":
            value = re.split(r"[;&|)]", value)[0]
        hidden.append((name, value.strip("'\"")))
        return found[1] + HIDDEN

    for before, argument in zip(["", *command], command, strict=False):
        if _FLAG.fullmatch(before) and not argument.startswith("--"):
            hidden.append((before, argument))
            shown.append(HIDDEN)
            continue
        hidden += hidden_in_urls(argument)
        text, is_script = without_credentials(argument), re.fullmatch(r"-[a-z]*c", before)
        if not is_script:
            text = _WHOLE_ASSIGNMENT.sub(hide, text)
        text = _FLAG_IN_A_SCRIPT.sub(hide, _NAMED_VALUE.sub(hide, text))
        shown.append(_KNOWN_SHAPES.sub(HIDDEN, text))
    return shown, [(name, value) for name, value in hidden if value != HIDDEN]


def hidden_in_urls(text: str) -> list[tuple[str, str]]:
    """A signed query changes with each request, so only its secrets count."""
    logins = re.findall(r"://(?:[^/\s:]*:([^/\s]+)|([^/\s:]{16,}))@", text)
    found = [("password", password or token) for password, token in logins]
    for query in re.findall(r"://[^\s?]+\?([^\s'\"]+)", text):
        pairs = re.findall(r"([^&=]*)=([^&]*)", query)
        found += [pair for pair in pairs if is_secret(*pair)] or [("query", query)]
    return found


def is_secret(name: str, value: str) -> bool:
    if _KNOWN_SHAPES.search(value) or without_credentials(value) != value:
        return True
    if _ORDINARY_NAME.search(name) or _SWITCH.fullmatch(value):
        return False
    if _COUNT_OF_TOKENS.search(name) and _NUMBER.fullmatch(value):
        return False
    may_be_one = re.search(rf"{_SECRET_NAME}$", name, re.I) and not _PLAIN_WORD.fullmatch(value)
    return bool(_CREDENTIAL_NAME.search(name) or may_be_one)


def digest_of(hidden: Iterable[tuple[str, str]]) -> str | None:
    """Tells runs apart by their hidden values. A secret has none: it might be guessed from it."""
    values = [value for name, value in hidden if not is_secret(name, value)]
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:8] if values else None


class Redactor:
    """Removes hidden values from a text that will be stored or published."""

    def __init__(self, hidden: Iterable[tuple[str, str]], inherited: Mapping[str, str]) -> None:
        """`hidden` are the names and values that a Result hides."""
        secret: set[str] = set()
        ordinary: set[str] = set()
        outer = inherited.get(HIDDEN_VARIABLES, "").split()
        for name, value in [*hidden, *((name, inherited.get(name, "")) for name in outer)]:
            if is_secret(name, value):
                secret |= _spellings(value)
            elif len(value) >= _SHORTEST_ORDINARY_VALUE and not _NUMBER.fullmatch(value):
                ordinary |= _spellings(value)
        for name, value in inherited.items():
            if name == "PWD" or not is_secret(name, value):
                continue
            if not (value.startswith("/") and os.path.exists(value)):  # noqa: PTH110 (never raises)
                # A short one, such as `test`, may stand in a command by chance.
                is_short = len(value) < _SHORTEST_ORDINARY_VALUE
                (ordinary if is_short else secret).update(_spellings(value))
        self._secret, self._every = _any_of(secret), _any_of(secret | ordinary)

    def text(self, text: str) -> str:
        return _KNOWN_SHAPES.sub(HIDDEN, without_credentials(self._every.sub(HIDDEN, text)))

    def argument(self, text: str) -> str:
        """For a fact that runs are matched by, which loses only real secrets."""
        return _KNOWN_SHAPES.sub(HIDDEN, self._secret.sub(HIDDEN, text))


def _spellings(value: str) -> set[str]:
    """Its lines and its password, each also as an error message might quote it."""
    lines = [line for line in value.splitlines() if len(line) >= _SHORTEST_ORDINARY_VALUE]
    parts = {value, *lines, *re.findall(r"^(?i:bearer|basic) (\S+)", value)}
    parts |= {part for name, part in hidden_in_urls(value) if is_secret(name, part)}
    quoted = ((each, ascii(each)[1:-1], json.dumps(each)[1:-1]) for each in parts)
    in_urls = (urllib.parse.quote(each, safe="", errors="replace") for each in parts)
    return {spelling for each in quoted for spelling in each} | set(in_urls)


def _any_of(values: set[str]) -> re.Pattern[str]:
    def pattern(value: str) -> str:
        is_short = len(value) < _SHORTEST_ORDINARY_VALUE
        return rf"(?<![^\W_]){re.escape(value)}(?![^\W_])" if is_short else re.escape(value)

    longest_first = sorted(filter(str.strip, values), key=len, reverse=True)
    return re.compile("|".join(map(pattern, longest_first)) or r"\A(?!)")
