"""Each documented formula, worked in NumPy from numerical gradients, against each framework."""

import numpy as np
import pytest
from support import FRAMEWORKS

from trainmark.models import Graph, images
from trainmark.spec.train import TrainSpec

GRAPH = Graph.ending_in(images(1, 5).flatten().dense(4, bias=False).batch_norm().dense(3))
BASE = {"graph": GRAPH.data, "batch_size": 6}
RATES = [0.05, 0.1, 0.0, 0.02]

TF = {"epsilon_placement": "tensorflow"}
CASES = {
    "sgd": {"optimizer": "sgd"},
    "momentum": {"momentum": 0.8},
    "stock": {"preset": "stock"},
    "nesterov": {"nesterov": True},
    "clip_value": {"clip_value": 0.05},
    "clip_norm": {"clip_norm": 0.2},
    "accumulate": {"accumulate": 3},
    "rmsprop": {"optimizer": "rmsprop", "epsilon": 0.1, "rmsprop_decay": 0.7},
    "rmsprop_tf": {"optimizer": "rmsprop", "epsilon": 0.1, "rmsprop_initial": 1, **TF},
    "adam": {"optimizer": "adam", "epsilon": 0.01, "beta1": 0.8, "beta2": 0.9},
    "adam_stock": {"optimizer": "adam", "epsilon": 0.01, "preset": "stock"},
    "adam_tf": {"optimizer": "adam", "epsilon": 0.01, **TF},
    "adamw": {"optimizer": "adamw", "epsilon": 0.01},
    "adamw_tf": {"optimizer": "adamw", "epsilon": 0.01, **TF},
    "lars": {"optimizer": "lars", "lars_trust": 0.5, "epsilon": 0.01},
}


def loss_of(w, x, labels):
    hidden = x @ w["dense_1.weight"].T
    hidden = (hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-5)
    hidden = hidden * w["batch_norm_1.weight"] + w["batch_norm_1.bias"]
    logits = hidden @ w["dense_2.weight"].T + w["dense_2.bias"]
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(x)), labels])


def gradients_of(w, x, label_sets):
    found = {name: np.zeros_like(each) for name, each in w.items()}
    for name, each in w.items():
        for index in np.ndindex(each.shape):
            for sign in (1, -1):
                moved = each.copy()
                moved[index] += sign * 1e-6
                losses = [loss_of(w | {name: moved}, x, labels) for labels in label_sets]
                found[name][index] += sign * np.mean(losses) / 2e-6
    return found


def updated(o, w, g, m, v, decay, rate, t):
    tensorflow = o.epsilon_placement == "tensorflow"
    if o.optimizer == "lars":
        if w.ndim > 1:
            size = np.linalg.norm(w)
            g = (
                o.lars_trust
                * size
                / (np.linalg.norm(g) + decay * size + o.epsilon)
                * (g + decay * w)
            )
        m = o.momentum * m + rate * g
        return w - m, m, v
    if o.optimizer == "adamw":
        w = w - rate * decay * w
    else:
        g = g + decay * w
    if o.optimizer == "sgd":
        return w - rate * g, m, v
    if o.optimizer == "momentum":
        m = o.momentum * m + g
        return w - rate * (g + o.momentum * m if o.nesterov else m), m, v
    if o.optimizer == "rmsprop":
        v = o.rmsprop_decay * v + (1 - o.rmsprop_decay) * g**2
        step = rate * g / np.sqrt(v + o.epsilon) if tensorflow else g / (np.sqrt(v) + o.epsilon)
        m = o.momentum * m + step
        return w - (m if tensorflow else rate * m), m, v
    m, v = o.beta1 * m + (1 - o.beta1) * g, o.beta2 * v + (1 - o.beta2) * g**2
    first, second = 1 - o.beta1**t, 1 - o.beta2**t
    if tensorflow:
        return w - rate * np.sqrt(second) / first * m / (np.sqrt(v) + o.epsilon), m, v
    return w - rate * (m / first) / (np.sqrt(v / second) + o.epsilon), m, v


def expected_weights(options, found, rates=RATES):
    o = TrainSpec(**{"optimizer": "momentum"} | options)
    w = {name: found[f"before/{name}"].astype(float) for name in GRAPH.trainable}
    m, v = dict.fromkeys(w, 0), dict.fromkeys(w, o.rmsprop_initial)
    x, labels = (
        found["inputs"].reshape(6, 5).astype(float),
        found["labels"].reshape(len(rates), -1, 6),
    )
    for t, rate in enumerate(rates, 1):
        g = gradients_of(w, x, labels[t - 1])
        if o.clip_value:
            g = {name: each.clip(-o.clip_value, o.clip_value) for name, each in g.items()}
        norm = np.sqrt(sum((each**2).sum() for each in g.values()))
        for name in w:
            decay = 0 if name.startswith("batch_norm") else o.weight_decay
            clipped = g[name] * min(1, (o.clip_norm or norm) / norm)
            w[name], m[name], v[name] = updated(
                o, w[name], clipped, m[name], v[name], decay, rate, t
            )
    return w


def assert_follows_formula(name, options, found, tolerance):
    for key, wanted in expected_weights(options, found).items():
        np.testing.assert_allclose(
            found[f"after/{key}"], wanted, atol=tolerance, err_msg=f"{name} {key}"
        )


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_optimizer_follows_its_formula(drive, framework):
    options = {name: BASE | {"weight_decay": 0.1} | case for name, case in CASES.items()}
    found = drive(
        framework, {name: {"options": each, "rates": RATES} for name, each in options.items()}
    )
    for name, each in found.items():
        assert_follows_formula(name, options[name], each, 1e-5)
        assert each["after/counter/updates"] == len(RATES)
        assert each["compilations"] <= (3 if name == "accumulate" else 1), name


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_16_bits_and_the_loss_scale(drive, framework):
    fp16 = BASE | {"precision": "fp16"}
    clean = {
        "bf16": BASE | {"precision": "bf16"},
        "dynamic": fp16 | {"loss_scale_period": 3},
        "static": fp16 | {"loss_scale": 64, "clip_norm": 0.2},
        "adam": fp16 | CASES["adam"],
        "variables": fp16 | {"fp16_variables": True},
    }
    cases = {name: {"options": options, "rates": RATES} for name, options in clean.items()}
    for name in ("momentum", "adam", "lars"):
        cases[f"overflow_{name}"] = {
            "options": fp16 | CASES[name],
            "rates": RATES,
            "loss_scale": 2**24,
        }
    cases["stuck"] = {"options": fp16 | {"loss_scale": 2**30}, "rates": RATES}
    found = drive(framework, cases)

    for name, options in clean.items():
        assert_follows_formula(name, options, found[name], 2e-2 if name == "bf16" else 4e-3)
    assert found["dynamic"]["after/counter/loss_scale"] == 2048
    assert found["static"]["after/counter/loss_scale"] == 64
    assert found["dynamic"]["after/dense_1.weight"].dtype == np.float32
    assert found["variables"]["after/dense_1.weight"].dtype == np.float16
    assert found["variables"]["after/batch_norm_1.weight"].dtype == np.float32
    for name in cases.keys() - clean.keys():
        each = found[name]
        assert (each["after/counter/skipped_steps"], each["after/counter/updates"]) == (4, 0), name
        assert each["after/counter/loss_scale"] == (2**30 if name == "stuck" else 2**20)
        for key in each:
            if key.startswith("after/") and "dense" in key:
                np.testing.assert_array_equal(each[key], each[key.replace("after", "before")], key)
