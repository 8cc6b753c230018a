"""A common slip is refused, and the message says what to type."""

import shlex

import pytest

from trainmark.cli import hints
from trainmark.spec.train import TrainSpec


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("run resnet50", "use --model resnet50"),
        ("run --steps 3 timm:vit_base", "use --model timm:vit_base"),
        ("tune gpt2", "use --model gpt2"),
        ("run train.py", "`trainmark watch -- python train.py`"),
        ("run matmull", "Did you mean matmul?"),
        ("run --steps 3 matmul", "`trainmark run matmul [OPTIONS]`"),
        ("run --device cuda", "Use --device gpu."),
        ("run --device=CUDA:1", "--gpus 1"),
        ("run --strategy fsdp", "Use --strategy sharded"),
        ("run --strategy ddp", "Use --strategy allreduce"),
        ("run --grad-accum 4", "Use --accumulate."),
        ("run --gradient_accumulation_steps=4", "Use --accumulate."),
        ("run --gpus 64", "for 64 GPUs, use --devices 64."),
        ("run --gpus all", "Use --devices all."),
        ("run --devices 0,1", "use --gpus 0,1."),
        ("run --lr 0.1", "Use --learning-rate."),
        ("run --bs 8", "Use --batch-size."),
        ("run -b 8", "Use --batch-size."),
        ("run --amp", "Use --precision bf16 or --precision fp16."),
        ("run --fp16", "Use --precision fp16."),
        ("run matmul --dtype bf16", "Use --precision."),
        ("run input --num-workers 4", "Use --loader-threads."),
        ("run --framework pytorch", "Use --framework torch."),
        ("info --framework tf", "Use --framework tensorflow."),
        ("run --precision float16", "Use --precision fp16."),
        ("run --nproc-per-node 8", "Use --devices."),
        ("run --seq-len 512", "Use --sequence-length."),
        ("run --strategy tp", "Use --tensor-parallel N"),
        ("run --tp 2", "Use --tensor-parallel."),
        ("tune --gradient_checkpointing", "Use --activation-checkpointing full"),
        ("run --strategy HSDP", "Use --strategy hybrid_sharded"),
        ("run --model meta-llama/Llama-3.2-1B", "use --model hf:meta-llama/Llama-3.2-1B."),
        ("run hf:org/name", "use --model hf:org/name."),
        ("compare --a '--device cuda' --b ''", "Use --device gpu."),
        ("compare --a '--lr 1' --b ''", "Use --learning-rate."),
        ("resnet50", "`trainmark run --model resnet50`"),
        ("matmul", "`trainmark run matmul`"),
        ("train", "`trainmark run`"),
        ("--model lenet", "`trainmark run --model"),
        ("python train.py", "`trainmark watch -- python ...`"),
        ("watch python x.py", "Put -- before the command"),
        ("watch python x.py --lr 0.1", "Put -- before the command"),
        ("chek", "check"),
        ("run --batch-sise 4", "--batch-size"),
    ],
)
def test_a_slip_is_refused_with_its_hint(invoke, typed, hint):
    done = invoke(*shlex.split(typed))
    assert (done.status, done.out) == (2, "")
    assert hint in done.err


@pytest.mark.parametrize(
    ("typed", "wrong_hint"),
    [
        ("run matmul --lr 0.1", "--learning-rate"),
        ("watch --repeats 0 -- python x.py --device cuda", "--device"),
        ("run --gpus 0,1 --steps 0", "--devices"),
        ("run --model nets/mine.py --steps 0", "hf:"),
        ("results train", "trainmark run"),
    ],
)
def test_no_hint_is_given_that_does_not_apply(invoke, typed, wrong_hint):
    done = invoke(*typed.split())
    assert done.status == 2
    assert wrong_hint not in done.err


def test_hints_lead_from_what_is_refused_to_what_exists():
    options = {each.flag: each for each in TrainSpec.offered_options()}
    for ours, theirs in hints._FLAGS.items():
        assert ours.split()[0] in options
        assert not options.keys() & {f"--{name}" for name in theirs.split()}
    for flag, table in hints._VALUES.items():
        for ours, theirs in table.items():
            better_flag, better_value = ours.replace(",", "").split()[:2]
            options[better_flag].convert(better_value)
            for value in theirs.split():
                with pytest.raises(ValueError, match=flag):
                    options[flag].convert(value)
