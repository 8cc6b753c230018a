"""Data sets on disk as batches of NumPy arrays, for every framework.

Importing this package needs NumPy alone; decoders load with the feature that uses them.
"""

from trainmark.data.batches import RESIZE_METHODS, PipelineOptions
from trainmark.data.dataset import Dataset
from trainmark.data.download import download_dataset
from trainmark.data.formats import open_dataset
from trainmark.data.make import make_dataset
from trainmark.data.pipeline import Batch, Pipeline, PipelineStats

__all__ = [
    "RESIZE_METHODS",
    "Batch",
    "Dataset",
    "Pipeline",
    "PipelineOptions",
    "PipelineStats",
    "download_dataset",
    "make_dataset",
    "open_dataset",
]
