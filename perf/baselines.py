"""Each framework's usual training code, untuned: `baselines.py NAME MODEL BATCH STEPS`.

All train on one synthetic batch, and time STEPS after two of warm-up. All but
`mixed_on_gpu` are in fp32.
"""

import json
import resource
import sys
import time

import numpy as np

WARMUP = 2
CLASSES = 1000


def batch_of(size, side=224):
    rng = np.random.default_rng(0)
    images = rng.uniform(-1, 1, (size, side, side, 3)).astype(np.float32)
    return images, rng.integers(CLASSES, size=size)


def steps_per_second(step, steps, wait=lambda: None):
    for _ in range(WARMUP):
        step()
    wait()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    return steps / (time.perf_counter() - start)


def pytorch(name, size, steps, wrap=lambda model: model, device="cpu"):
    import torch
    import torchvision

    model = wrap(torchvision.models.get_model(name).to(device).train())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    images, labels = (torch.from_numpy(each).to(device) for each in batch_of(size))
    images = images.permute(0, 3, 1, 2).contiguous()

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return steps_per_second(step, steps, getattr(torch, device).synchronize)


def mixed_on_gpu(name, size, steps):
    """The same loop under bf16 autocast."""
    return pytorch(name, size, steps, device="cuda")


def transformers_loop(folder, size, steps):
    """A causal language model with AdamW, from a config.json that also has its `length`."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = torch.randint(config.vocab_size, (size, config.length))

    def step():
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    return steps_per_second(step, steps) * config.length


def distributed(name, size, steps):
    """The same loop as one rank of DistributedDataParallel, under torchrun."""
    import torch

    torch.distributed.init_process_group("gloo")
    rate = pytorch(name, size, steps, wrap=torch.nn.parallel.DistributedDataParallel)
    ranks, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    torch.distributed.destroy_process_group()
    return rate * ranks if rank == 0 else sys.exit()


def keras(name, size, steps):
    """`fit` on Keras's own application, on the backend that KERAS_BACKEND names."""
    import keras

    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.001, momentum=0.9), loss)
    images, labels = batch_of(size, model.input_shape[1])
    ends = []

    def on_end(batch, logs):
        float(logs["loss"])  # waits for the step
        ends.append(time.perf_counter())

    count = WARMUP + steps
    model.fit(
        np.tile(images, (count, 1, 1, 1)),
        np.tile(labels, count),
        batch_size=size,
        verbose=0,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=on_end)],
    )
    return steps / (ends[-1] - ends[WARMUP - 1])


def gluon(name, size, steps):
    import mxnet as mx

    model = mx.gluon.model_zoo.vision.get_model(name)
    model.initialize(mx.init.Xavier())
    model.hybridize(static_alloc=True, static_shape=True)
    options = {"learning_rate": 0.001, "momentum": 0.9}
    trainer = mx.gluon.Trainer(model.collect_params(), "sgd", options)
    loss_of = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    images, labels = batch_of(size, 299 if name == "inceptionv3" else 224)
    images, labels = mx.nd.array(images.transpose(0, 3, 1, 2)), mx.nd.array(labels)

    def step():
        with mx.autograd.record():
            loss = loss_of(model(images), labels)
        loss.backward()
        trainer.step(size)
        mx.nd.waitall()

    return steps_per_second(step, steps)


if __name__ == "__main__":
    function, model_name, batch_size, step_count = sys.argv[1:]
    rate = globals()[function](model_name, int(batch_size), int(step_count)) * int(batch_size)
    print(json.dumps([rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]))
