"""Language models on real text, the user's own too. All in this process."""

import math
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from frameworks.user_modules import Net, built
from torch import nn
from torch.nn import functional

from trainmark.benchmarks.reading import open_validation
from trainmark.benchmarks.resolve import Resolution
from trainmark.benchmarks.train.evaluation import evaluator_for
from trainmark.benchmarks.train.job import prepare
from trainmark.core.errors import UsageError
from trainmark.core.reporter import Reporter
from trainmark.models import Graph, TorchModel, tokens
from trainmark.spec.plan import Plan
from trainmark.spec.train import TrainSpec
from trainmark.training.trainer import Trainer

__all__ = ["built"]  # a fixture

V, B, T = 257, 3, 8
TRAIN, HELD_OUT = topics["assert"][:400], topics["break"][:37]
REPORT = Reporter(lambda _: None)
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "train.txt").write_text(TRAIN, "utf-8")
    (folder / "val.txt").write_text(HELD_OUT, "utf-8")
    return {"data": str(folder), "tokenizer": "bytes"}


def ids(*shape):
    return torch.randint(1, V, shape)


class GPT(nn.Module):
    """With nanoGPT's interface."""

    def __init__(self, vocabulary=V, padding=None):
        super().__init__()
        self.table, self.head = nn.Embedding(vocabulary, 6, padding), nn.Linear(6, vocabulary)

    def logits(self, idx):
        return self.head(self.table(idx).cumsum(1))

    def forward(self, idx, targets=None):
        logits = self.logits(idx)
        if targets is None:
            return logits[:, [-1]], None
        return logits, functional.cross_entropy(
            logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1, label_smoothing=0.1
        )


class SelfLabelling(GPT):
    def forward(self, idx):
        return functional.cross_entropy(self.logits(idx[:, :-1]).transpose(1, 2), idx[:, 1:])


class WordLSTM(nn.Module):
    """As in PyTorch's examples: sequence first, with flat log-probabilities."""

    def __init__(self):
        super().__init__()
        self.table, self.rnn, self.head = nn.Embedding(V, 6), nn.LSTM(6, 5), nn.Linear(5, V)

    def logits(self, idx):
        return self.head(self.rnn(self.table(idx.t()))[0]).transpose(0, 1)

    def forward(self, input, hidden):
        output, hidden = self.rnn(self.table(input), hidden)
        return self.head(output).view(-1, V).log_softmax(1), hidden


def lstm(length=T):
    state = torch.zeros(1, B, 5), torch.zeros(1, B, 5)
    return TorchModel(WordLSTM(), (ids(length, B), state), ids(length * B))


def llama(vocabulary=V):
    config = transformers.LlamaConfig(vocab_size=vocabulary, max_position_embeddings=T, **SIZES)
    return transformers.LlamaForCausalLM(config)


def padded_llama():
    x, mask = ids(B, T), torch.ones(B, T, dtype=torch.long)
    mask[0, 3:] = 0
    return llama(), {"input_ids": x, "attention_mask": mask, "labels": x}


def padded_gpt():
    x = ids(B, T)
    x[0, 3:] = 0
    return GPT(padding=0), (x, ids(B, T))


# Each one's batch, and the tokens in it.
MODELS = {
    "nanoGPT": (lambda: (GPT(), (ids(B, T), ids(B, T))), B * T),
    "padding index": (padded_gpt, B * T - 5),
    "sequence first": (lstm, B * T),
    "transformers": (padded_llama, B * T - 5),
    "no labels": (lambda: (llama(), {"input_ids": ids(B, T)}), B * T),
    "alone": (llama, T),
}


def expected_loss(logits_of, length=T, last=None):
    """Over the held-out text, a sequence at a time."""
    stream, losses = torch.tensor([*HELD_OUT.encode(), 256]), []
    for start in range(0, len(stream) - 1, length):
        row = stream[start : start + length + 1]
        logits = logits_of(row[None, :-1])[0]
        losses += functional.cross_entropy(logits, row[1:], reduction="none").tolist()[:last]
    return pytest.approx(np.mean(losses), rel=1e-5), len(losses)


def evaluated(job):
    held = open_validation(job.spec, job.config.plan, None, job.data, V, REPORT)
    found = evaluator_for(job, held, REPORT).evaluate(0)
    return found.loss, found.tokens


def job_of(**options):
    spec = TrainSpec(device="cpu", **options)
    plan = Plan.for_spec(spec)
    return prepare(spec, plan, Resolution(spec, plan, REPORT), REPORT)


@pytest.mark.parametrize(("function", "count"), MODELS.values(), ids=MODELS)
def test_a_language_model_counts_tokens_without_padding(built, function, count):
    run = built(function)
    assert (run.job.unit, run.job.work_per_batch, run.spec.sequence_length) == ("tokens", count, T)
    assert run.spec.optimizer == "adamw"
    assert built(function, forward_only=True).job.work_per_batch == count


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_and_is_evaluated_on_each_tokens_successor(built, text, name):
    job = built(MODELS[name][0], **text).job
    module, size = job.trainer.module, job.config.batch_size
    logits_of = getattr(module, "logits", lambda x: module(x).logits)
    assert job.work_per_batch == size * T
    assert evaluated(job) == expected_loss(logits_of)

    rows = ids(size, T + 1)
    batch = job.trainer.place_batch(rows[:, :-1].numpy(), rows[:, 1:].numpy())
    is_gpt, seen = isinstance(module, GPT), T - hasattr(module, "generate")
    logits, labels = logits_of(rows[:, :-1])[:, :seen], rows[:, 1 : seen + 1]
    wanted = functional.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1 * is_gpt)
    assert job.trainer.train(*batch, None)[0].item() == pytest.approx(wanted.item(), rel=1e-5)


def test_a_model_that_makes_its_own_labels_or_has_a_square_batch_is_evaluated(built, text):
    job = built((SelfLabelling(), ids(B, T)), **text).job
    assert evaluated(job) == expected_loss(job.trainer.module.logits, last=T - 1)
    job = built(lambda: lstm(B), **text).job
    assert evaluated(job) == expected_loss(job.trainer.module.logits, B)


def test_flops_are_per_token(built):
    assert built(MODELS["nanoGPT"][0]).flops()["flops_per_sample"] == 2 * 6 * V


def classifier(classes=2, per_token=False):
    def compute(net, x):
        return net.b(net.a(x) if per_token else net.a(x).mean(1))

    net = Net(compute, a=nn.Embedding(V, 6), b=nn.Linear(6, classes))
    return net, (ids(B, T), torch.zeros((B, T) if per_token else B, dtype=torch.long))


@pytest.mark.parametrize("options", [{}, {"classes": V}, {"per_token": True}], ids=str)
def test_a_text_classifier_counts_samples_and_reads_no_text(built, text, options):
    run = built(classifier(**options))
    assert (run.job.unit, run.spec.sequence_length, run.spec.optimizer) == (
        "samples",
        None,
        "momentum",
    )
    with pytest.raises(UsageError, match="cannot read text"):
        built(classifier(**options), **text)


def test_a_model_that_sees_later_tokens_is_not_given_text(built, text):
    config = transformers.BertConfig(vocab_size=V, **SIZES)
    bert = transformers.BertForMaskedLM(config), {"input_ids": ids(B, T), "labels": ids(B, T)}
    assert built(bert).job.unit == "tokens"
    with pytest.raises(UsageError, match="depend on later tokens"):
        built(bert, **text)


def test_the_vocabulary_grows_to_fit_or_is_refused(built, text):
    def sized(classes=10):
        return GPT(classes), (ids(B, T) % 10, ids(B, T) % 10)

    run = built(lambda: llama(10), **text)
    assert run.job.trainer.module.lm_head.out_features == run.spec.classes == V
    assert "grew from 10 to 257" in run.job.data.notes[0]
    assert built(sized, **text).spec.classes == V
    with pytest.raises(UsageError, match="vocabulary of 10 tokens, and the data needs 257"):
        built(sized(), **text)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_every_framework_gives_the_exact_loss_of_a_graph(text, framework):
    graph = Graph.ending_in(tokens(T).embedding(V, 6).attention(1, causal=True).dense(V)).data
    ours, other = (
        job_of(graph=graph, batch_size=B, framework=f, **text) for f in ("torch", framework)
    )
    pad = lambda x: functional.pad(x, (0, T - x.shape[1]))  # noqa: E731
    assert evaluated(other) == expected_loss(
        lambda x: ours.trainer.forward(pad(x))[:, : x.shape[1]]
    )


HUB_CONFIGS = {
    "experts": lambda: transformers.MixtralConfig(
        num_key_value_heads=2, num_local_experts=2, output_router_logits=True, vocab_size=9, **SIZES
    ),
    "masked": lambda: transformers.BertConfig(vocab_size=9, **SIZES),
    "sequence to sequence": lambda: transformers.T5Config(
        vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    ),
}


@pytest.mark.parametrize(("name", "count"), [*zip(HUB_CONFIGS, (37, 9, 17), strict=True)])
def test_a_hub_model_weighs_only_the_tokens_that_it_predicts(text, tmp_path, name, count):
    HUB_CONFIGS[name]().save_pretrained(tmp_path)
    options = {"model": f"hf:{tmp_path}", "sequence_length": T, **text}
    one, several = (job_of(batch_size=size, **options) for size in (1, B))
    loss, counted = evaluated(one)
    assert evaluated(several) == (pytest.approx(loss, rel=1e-5), counted)
    assert (counted, loss) == (count, pytest.approx(math.log(V), rel=0.2))
    if name == "experts":  # without the loss that balances them
        x, y = ids(2, 1, T).numpy()
        assert one.trainer.summed_loss(x, y) == pytest.approx(
            Trainer.summed_loss(one.trainer, x, y)
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": True}, "--cache has no effect .* it holds text"),
        ({"model": "lenet"}, "reads images, but .* holds text"),
        ({"distortions": True}, "--distortions has no effect"),
        ({"dataset": "mnist"}, "holds text"),
        ({"classes": 100}, "too few for 257"),
        ({"sequence_length": 512}, "has 401 tokens, and a sequence needs 513"),
        ({"target_accuracy": 0.5}, "--target-accuracy is for image classifiers"),
        ({"eval_every": 1, "mlperf_log": "log"}, "--mlperf-log is for image classifiers"),
    ],
)
def test_options_that_do_not_fit_text_are_refused(text, options, message):
    with pytest.raises(UsageError, match=message):
        job_of(**{"model": "llama_tiny"} | text | options)
