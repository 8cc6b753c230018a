"""The layer kinds as MXNet symbols, with channels first. Sequences are left out."""

from typing import Any

from mxnet import sym

from trainmark.models.graph import Layer

Symbol = Any


class Operators:
    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def _cast(self, x: Symbol) -> Symbol:
        return x if x is None or self._dtype == "float32" else x.astype(self._dtype)

    def input(self, layer: Layer, x: Symbol) -> Symbol:
        return self._cast(x)

    def conv(self, layer: Layer, x: Symbol, weight: Symbol, bias: Symbol = None) -> Symbol:
        options = layer.options
        (top, bottom), (left, right) = options["padding"]
        if (top, left) != (bottom, right):
            widths = (0, 0, 0, 0, 0, bottom - top, 0, right - left)
            x = sym.pad(x, mode="constant", pad_width=widths)
        return sym.Convolution(
            x,
            self._cast(weight),
            self._cast(bias),
            no_bias=bias is None,
            kernel=tuple(options["kernel"]),
            stride=tuple(options["stride"]),
            pad=(top, left),
            num_filter=options["channels"],
            num_group=options["groups"],
        )

    def dense(self, layer: Layer, x: Symbol, weight: Symbol, bias: Symbol = None) -> Symbol:
        return sym.FullyConnected(
            x, self._cast(weight), self._cast(bias), no_bias=bias is None, num_hidden=layer.shape[0]
        )

    def batch_norm(
        self,
        layer: Layer,
        x: Symbol,
        bias: Symbol,
        mean: Symbol,
        variance: Symbol,
        weight: Symbol = None,
    ) -> Symbol:
        return sym.BatchNorm(
            x,
            sym.ones(layer.shape[-1:]) if weight is None else weight,
            bias,
            mean,
            variance,
            eps=layer.options["epsilon"],
            momentum=layer.options["decay"],
            fix_gamma=False,
        )

    def lrn(self, layer: Layer, x: Symbol) -> Symbol:
        size, options = 2 * layer.options["radius"] + 1, layer.options
        return sym.LRN(x, nsize=size, alpha=options["alpha"] * size, beta=options["beta"], knorm=1)

    def activation(self, layer: Layer, x: Symbol) -> Symbol:
        function = layer.options["function"]
        if function in ("relu", "tanh"):
            return sym.Activation(x, act_type=function)
        if function == "silu":
            return x * sym.sigmoid(x)
        return sym.clip(x, 0, 6) if function == "relu6" else sym.LeakyReLU(x, act_type="gelu")

    def dropout(self, layer: Layer, x: Symbol) -> Symbol:
        return sym.Dropout(x, p=layer.options["rate"]) if layer.options["rate"] else x

    def pool(self, layer: Layer, x: Symbol) -> Symbol:
        options = layer.options
        (top, bottom), (left, right) = options["padding"]
        return sym.Pooling(
            x,
            kernel=tuple(options["kernel"]),
            stride=tuple(options["stride"]),
            pad=(top, left),
            pool_type="max" if options["function"] == "max" else "avg",
            count_include_pad=False,
            # Rounding up adds the one window that reaches into an odd pixel of padding.
            pooling_convention="valid" if (top, left) == (bottom, right) else "full",
        )

    def global_average(self, layer: Layer, x: Symbol) -> Symbol:
        return sym.flatten(sym.Pooling(x, global_pool=True, pool_type="avg"))

    def flatten(self, layer: Layer, x: Symbol) -> Symbol:
        return sym.flatten(sym.transpose(x, (0, 2, 3, 1)))

    def shortcut(self, layer: Layer, x: Symbol) -> Symbol:
        stride, extra = layer.options["stride"], layer.options["extra"]
        x = sym.Pooling(x, kernel=(1, 1), stride=(stride, stride), pool_type="avg")
        # It pads only axes after the second.
        widths = (0, 0, 0, 0, extra, extra, 0, 0, 0, 0)
        return sym.squeeze(sym.pad(sym.expand_dims(x, 1), mode="constant", pad_width=widths), 1)

    def add(self, layer: Layer, x: Symbol, y: Symbol) -> Symbol:
        return x + y

    def multiply(self, layer: Layer, x: Symbol, y: Symbol) -> Symbol:
        return x * y

    def concat(self, layer: Layer, *xs: Symbol) -> Symbol:
        if len(layer.shape) == 3 and any(n % 16 for *_, n in layer.input_shapes):
            # oneDNN cannot split a gradient inside a block of channels; it leaves 3 axes alone.
            rows = sym.concat(*(x.reshape((0, 0, -1)) for x in xs), dim=1)
            return rows.reshape((0, 0, *layer.shape[:2]))
        return sym.concat(*xs, dim=1)
