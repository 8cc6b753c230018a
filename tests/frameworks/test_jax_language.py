"""JAX's chunked loss and its use of Optax. JAX stays out of the test process, which forks."""

import json
import subprocess
import sys

import pytest
from support import cli

CHUNKED = """
import jax, jax.numpy as jnp, numpy as np
from trainmark.frameworks.jax import chunked_loss

chunked_loss.MIN_TOKENS, chunked_loss.CHUNK_ELEMENTS["cpu"] = 4, 1
rng = np.random.default_rng(0)
hidden, weight, bias = (np.float32(rng.normal(size=s)) for s in [(2, 7, 5), (13, 5), 13])
labels, head = rng.integers(13, size=(2, 7)), {"weight": weight, "bias": bias}
labels[0, 3:] = -100

def whole(hidden, head):
    likelihoods = jax.nn.log_softmax(hidden @ head["weight"].T + head["bias"])
    return -3 * (likelihoods * jax.nn.one_hot(labels, 13)).sum()

def chunked(hidden, head):
    return 3 * chunked_loss.summed_loss(hidden, head, labels, "cpu")

found, wanted = (jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, head) for f in (chunked, whole))
jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), found, wanted)
np.testing.assert_allclose(jax.jit(chunked)(hidden, head), wanted[0], 1e-5)
traced = str(jax.make_jaxpr(jax.grad(chunked, (0, 1)))(hidden, head))
assert "[4,13]" in traced
assert not any(f"[{tokens},13]" in traced for tokens in ("14", "16", "2,7", "4,4"))

from trainmark.frameworks.jax.trainer import JaxTrainer
from trainmark.models import Graph, tokens
from trainmark.spec.train import TrainSpec
from trainmark.training.config import TrainConfig

graph = Graph.ending_in(tokens(7).embedding(13, 4).rms_norm().dense(13))
trainer = JaxTrainer(TrainConfig(spec=TrainSpec(), compile=True), graph)
inputs = rng.integers(13, size=(2, 7))
likelihoods = jax.nn.log_softmax(trainer.forward(trainer.place_inputs(inputs)))
wanted = -(likelihoods * jax.nn.one_hot(labels, 13)).sum(), 10
np.testing.assert_allclose(trainer.summed_loss(inputs, labels), wanted, 1e-5)
"""


def test_the_chunked_loss_is_the_whole_one_without_whole_logits():
    done = subprocess.run([sys.executable, "-c", CHUNKED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_checkpoint_made_with_optax_resumes_without_it(tmp_path):
    (tmp_path / "optax.py").write_text("raise ModuleNotFoundError(name='optax')")
    flags = "run --framework jax --device cpu --model llama_tiny --layers 1 --sequence-length 8"
    flags += " --devices 2 --batch-size 2 --warmup 0 --learning-rate 0.01 --no-monitors --json"

    def run(steps, *more):
        done = cli(*flags.split(), "--steps", str(steps), *more)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    saving = "--checkpoint-dir", str(tmp_path / "saved")
    whole, _, resumed = run(5), run(2, *saving), run(3, *saving, "--env", f"PYTHONPATH={tmp_path}")
    assert whole["settings"]["optax"]
    assert resumed["settings"]["optax"] is None
    metrics = resumed["metrics"]
    assert metrics["loss"]["value"] == pytest.approx(whole["metrics"]["loss"]["value"], rel=1e-5)
    assert metrics["throughput_per_device"]["value"] == metrics["throughput"]["value"] / 2
    assert metrics["mfu_datasheet"]["value"] is None
