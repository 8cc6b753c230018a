"""Params: one field for each flag, from keywords or from absl."""

import collections
import sys
from typing import Any

from absl import flags as absl_flags

from trainmark.core.errors import UsageError, unknown_name
from trainmark.tf_cnn.flags import COMMAND_LINE_FLAGS, FLAGS, OWN_FLAGS

_FIELDS = FLAGS | OWN_FLAGS

Params: Any = collections.namedtuple("Params", _FIELDS)  # type: ignore[misc]


def make_params(**overrides: Any) -> Any:
    for name in overrides.keys() - _FIELDS.keys():
        raise unknown_name("parameter", name, _FIELDS)
    params = Params(**{name: flag.default for name, flag in _FIELDS.items()} | overrides)
    validate_params(params)
    return params


def validate_params(params: Any) -> None:
    for name, flag in _FIELDS.items():
        if (value := getattr(params, name)) is None:
            continue
        if isinstance(flag.kind, tuple) and value not in flag.kind:
            raise UsageError(f"--{name} must be one of {list(flag.kind)}, not {value!r}.")
        if flag.least is not None and value < flag.least:
            raise UsageError(f"--{name} must be at least {flag.least}, not {value}.")
        if flag.most is not None and value > flag.most:
            raise UsageError(f"--{name} must be at most {flag.most}, not {value}.")


def define_flags(values: absl_flags.FlagValues = absl_flags.FLAGS) -> None:
    definers: dict[Any, Any] = {
        bool: absl_flags.DEFINE_boolean,
        int: absl_flags.DEFINE_integer,
        float: absl_flags.DEFINE_float,
        str: absl_flags.DEFINE_string,
        list: absl_flags.DEFINE_list,
    }
    for name, flag in (_FIELDS | COMMAND_LINE_FLAGS).items():
        help_text = flag.meaning if flag.fate == "honoured" else f"{flag.fate}: {flag.meaning}"
        if isinstance(flag.kind, tuple):
            absl_flags.DEFINE_enum(name, flag.default, flag.kind, help_text, flag_values=values)
        else:
            definers[flag.kind](name, flag.default, help_text, flag_values=values)


def make_params_from_flags(values: absl_flags.FlagValues = absl_flags.FLAGS) -> Any:
    given = (name for name in _FIELDS if not values[name].using_default_value)
    return make_params(**{name: values[name].value for name in given})


def warn(text: str) -> None:
    print(f"WARNING: {text}", file=sys.stderr, flush=True)


def note(text: str) -> None:
    print(f"NOTE: {text}", file=sys.stderr, flush=True)


def is_given(params: Any, name: str) -> bool:
    return bool(getattr(params, name) != FLAGS[name].default)


def check_flags(params: Any) -> None:
    """Refuse the flags that we cannot honour, and warn of those that mean nothing here."""
    for name, flag in FLAGS.items():
        if flag.fate == "refused" and is_given(params, name):
            raise UsageError(f"--{name} is not supported. {flag.meaning}.")
        if flag.fate == "ignored" and is_given(params, name):
            warn(f"--{name} is ignored. {flag.meaning}.")


def refuse_both(params: Any, first: str, *others: str) -> None:
    for other in others:
        if is_given(params, first) and is_given(params, other):
            raise UsageError(f"--{first} and --{other} cannot be used together.")
