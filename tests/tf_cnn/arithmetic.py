"""The original's test model, whose loss is mean(x · A · C). As a script, it is one task of it."""

import sys

import numpy as np
from absl import flags

from trainmark.tf_cnn import benchmark_cnn
from trainmark.tf_cnn.datasets import ArrayDataset

DATA = ArrayDataset(np.arange(16).reshape(16, 1, 1, 1), [0] * 16, 1, pixel_mean=1, pixel_std=1)
FLAGS = {
    "batch_size": 2,
    "num_gpus": 2,
    "num_batches": 4,
    "num_warmup_batches": 0,
    "display_every": 1,
    "init_learning_rate": 2**-4,
    "weight_decay": 2**-4,
}


class Product(benchmark_cnn.CNNModel):
    def __init__(self):
        super().__init__("test_model", image_size=1, batch_size=1, learning_rate=1)
        self.depth = 1

    def add_inference(self, cnn):
        for value in (1, 2):
            cnn.conv(1, 1, 1, activation=None, bias=None, kernel_initializer=value)
        cnn.reshape([-1, 1])

    def skip_final_affine_layer(self):
        return True

    def loss_function(self, inputs, result):
        return result.logits.mean()


if __name__ == "__main__":
    benchmark_cnn.define_flags()
    flags.FLAGS(sys.argv)
    benchmark_cnn.LOSS_AND_ACCURACY_DIGITS_TO_SHOW = 15
    benchmark_cnn.BenchmarkCNN(benchmark_cnn.make_params_from_flags(), DATA, Product()).run()
