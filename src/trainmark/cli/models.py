"""`trainmark models`."""

from typing import Any

from trainmark.cli.common import Json, print_json
from trainmark.models.registry import MODELS, Model
from trainmark.report.text import console, number, table


def command(*, json: Json = False) -> None:
    """List the built-in models."""
    models = [_describe(model) for model in MODELS]
    if json:
        print_json(models)
        return
    rows = [
        [
            model["name"],
            model["dataset"],
            "×".join(map(str, model["input_shape"])),
            number(model["parameters"]),
            number(model["flops_per_sample"] / 1e9),
        ]
        for model in models
    ]
    headers = ["Model", "Data set", "Input", "Parameters", "GFLOPs"]
    out = console()
    out.print(table(headers, rows, right=("Input", "Parameters", "GFLOPs")))
    out.print(
        "\nFLOPs are for the forward pass of one image or token; a multiply-add counts as two."
    )
    out.print("Your own: --model hf:NAME, torchvision:NAME, timm:NAME or file.py:function.")


def _describe(model: Model) -> dict[str, Any]:
    graph = model.graph()
    return {
        "name": model.name,
        "dataset": model.dataset,
        "input_shape": graph.input_shape,
        "classes": graph.classes,
        "parameters": graph.parameter_count,
        "flops_per_sample": graph.token_work.forward_flops if graph.reads_tokens else graph.flops,
    }
