"""The four frameworks side by side on a CPU, each against its usual code for the same model."""

import argparse
from functools import partial

from harness import alternate, baseline, ours, print_header, print_row

from trainmark.machine.limits import usable_physical_cores

# Our --model: the batch, the timed steps, Keras's name and Gluon's.
CASES = {
    "resnet50_v1": (16, 2, "ResNet50", "resnet50_v1"),
    "inception3": (8, 2, "InceptionV3", "inceptionv3"),
    "mobilenet_v2": (8, 3, "MobileNetV2", "mobilenetv2_1.0"),
}
USUAL = {"torch": None, "jax": "Keras", "tensorflow": "Keras", "mxnet": "Gluon"}


def contenders(model, framework, mxnet_python):
    batch, steps, keras, gluon = CASES[model]
    options = {"batch_size": batch, "steps": steps, "warmup": 2, "device": "cpu"}
    found = {"ours": partial(ours, model=model, framework=framework, **options)}
    environment = {"KERAS_BACKEND": framework, "CUDA_VISIBLE_DEVICES": ""}
    usual = partial(baseline, environment=environment)
    if USUAL[framework] == "Keras":
        found["usual"] = partial(usual, "keras", keras, batch, steps)
    elif USUAL[framework] == "Gluon" and mxnet_python:
        # By default MXNet would use half the cores.
        environment["OMP_NUM_THREADS"] = str(usable_physical_cores())
        found["usual"] = partial(usual, "gluon", gluon, batch, steps, python=mxnet_python)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--frameworks", nargs="+", default=list(USUAL), choices=USUAL)
    parser.add_argument("--mxnet-python", help="an interpreter with MXNet, for Gluon's model zoo")
    arguments = parser.parse_args()
    print_header("Model", "Batch", "Framework", "Ours, images/s", "Usual code", "Ratio")
    for model in arguments.models:
        for framework in arguments.frameworks:
            medians = alternate(
                contenders(model, framework, arguments.mxnet_python), arguments.rounds
            )
            rate, usual = medians["ours"][0], medians.get("usual", [None])[0]
            against = (
                (f"{USUAL[framework]} {usual:.2f}", f"{rate / usual:.2f}x") if usual else ("", "")
            )
            print_row(model, CASES[model][0], framework, f"{rate:.2f}", *against)
