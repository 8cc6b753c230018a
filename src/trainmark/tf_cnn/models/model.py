"""The base class of a custom model."""

from typing import Any, NamedTuple

from trainmark.core.errors import UsageError
from trainmark.models import Graph, images
from trainmark.tf_cnn import mlperf
from trainmark.tf_cnn.convnet_builder import MEAN_OUTPUT, ConvNetBuilder, Tensor


class BuildNetworkResult(NamedTuple):
    logits: Tensor
    extra_info: None = None


class CNNModel:
    """Subclass it, and build the layers in `add_inference`. They travel to the workers as data."""

    def __init__(
        self,
        model: str,
        image_size: int,
        batch_size: int,
        learning_rate: float,
        layer_counts: Any = None,
        fp16_loss_scale: float = 128,
        params: Any = None,
    ) -> None:
        self.model_name, self.image_size, self.depth = model, image_size, 3
        self.batch_size = self.default_batch_size = batch_size
        self.learning_rate, self.fp16_loss_scale = learning_rate, fp16_loss_scale
        self.layer_counts, self.params = layer_counts, params
        self.data_format = params.data_format if params else "NCHW"

    def add_inference(self, cnn: ConvNetBuilder) -> None:
        raise NotImplementedError(f"{type(self).__name__} must implement add_inference.")

    def skip_final_affine_layer(self) -> bool:
        return False

    def loss_function(self, inputs: Any, build_network_result: BuildNetworkResult) -> Any:
        """None is the mean cross-entropy. The one other loss is `result.logits.mean()`."""
        return None

    def get_learning_rate(self, global_step: int, batch_size: int) -> float:
        return self.learning_rate

    def filter_l2_loss_vars(self, variables: Any) -> list[Any]:
        mlperf.logger.log(mlperf.tags.MODEL_EXCLUDE_BN_FROM_L2, True)
        return [each for each in variables if "batchnorm" not in each.name]

    def get_model_name(self) -> str:
        return self.model_name

    def get_batch_size(self) -> int:
        return self.batch_size

    def set_batch_size(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def get_default_batch_size(self) -> int:
        return self.default_batch_size

    def get_layer_counts(self) -> Any:
        return self.layer_counts

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method, None) is not getattr(CNNModel, method, None)

    def build(self, classes: int, training: bool = True) -> tuple[Graph, str]:
        """The layer graph, and the name of its loss."""
        for hook in ("accuracy_function", "filter_l2_loss_vars", "postprocess", "reached_target"):
            if self.overrides(hook):
                raise UsageError(f"{self.model_name} overrides {hook}, which is not supported.")
        source = Tensor(images(self.image_size, self.depth), self.batch_size, self.data_format)
        cnn = ConvNetBuilder(source, training)
        self.add_inference(cnn)
        if not self.skip_final_affine_layer():
            cnn.affine(classes, activation=None)
        loss = self.loss_function(None, BuildNetworkResult(cnn.top_layer))
        if loss not in (None, MEAN_OUTPUT):
            raise UsageError("loss_function may return only None or `result.logits.mean()`.")
        return Graph.ending_in(cnn.top_layer.node), loss or "cross_entropy"
