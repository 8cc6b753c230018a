"""tf.data with fused decoding and cropping, delivering bytes as ours does."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainmark.core.errors import UsageError
from trainmark.data import Batch, Dataset, PipelineOptions
from trainmark.data.dataset import ArrayDataset, ImageDataset
from trainmark.data.images.convert import open_rgb

SHUFFLED_RECORDS = 2048
_PNG_DEPTH_AT, _PNG_COLOUR_TYPE_AT = 24, 25


def load(data: Dataset, options: PipelineOptions, workers: int) -> Iterator[Batch]:
    with tf.device("cpu"):
        if isinstance(data, ArrayDataset):
            examples = _shuffle(_slices(data.images, data.labels), data.size, options)
        else:
            assert isinstance(data, ImageDataset)
            examples = _decoded_images(data, options, workers)
        batches = examples.repeat(options.epochs if options.training else 1)
        batches = batches.batch(options.batch_size).prefetch(options.prefetch)
        iterator = batches.as_numpy_iterator()
    try:
        yield from (Batch(*batch) for batch in iterator)
    except (tf.errors.InvalidArgumentError, tf.errors.DataLossError) as error:
        advice = "--loader trainmark names a bad file."
        reason = error.message.partition("\nTraceback")[0]
        raise UsageError(f"tf.data cannot read {data.path}: {reason}\n{advice}") from None


def _slices(*columns: Any) -> Any:
    return tf.data.Dataset.from_tensor_slices(columns)


def _shuffle(examples: Any, buffer: int, options: PipelineOptions) -> Any:
    return examples.shuffle(buffer, options.seed) if options.training else examples


def _decoded_images(data: ImageDataset, options: PipelineOptions, workers: int) -> Any:
    prepare = _random_crop if options.training else _centre_crop

    def decode(encoded: Any, label: Any) -> Any:
        encoded = tf.cond(tf.io.is_jpeg(encoded), lambda: encoded, lambda: _as_jpeg(encoded))
        return tf.cast(prepare(encoded, options.image_size), tf.uint8), label

    def from_file(path: Any, label: Any) -> Any:
        return decode(tf.io.read_file(path), label)

    def from_record(record: Any) -> Any:
        kinds = {"image/encoded": tf.string, "image/class/label": tf.int64}
        features = {name: tf.io.FixedLenFeature([], kind) for name, kind in kinds.items()}
        found = tf.io.parse_single_example(record, features)
        return decode(found["image/encoded"], found["image/class/label"] - data.label_offset)

    files = list(data.files())
    if data.format == "tfrecords":
        records = _shuffle(tf.data.TFRecordDataset(files), SHUFFLED_RECORDS, options)
        return records.map(from_record, workers)
    return _shuffle(_slices(files, data.labels), data.size, options).map(from_file, workers)


def _as_jpeg(encoded: Any) -> Any:
    """One of ImageNet's JPEG files is a PNG, which the fused operators refuse."""
    head = tf.io.decode_raw(encoded, tf.uint8, fixed_length=32)
    is_png = tf.strings.substr(encoded, 1, 3) == "PNG"
    plain = is_png & (head[_PNG_DEPTH_AT] <= 8) & (head[_PNG_COLOUR_TYPE_AT] < 4)
    # TensorFlow reads no TIFF, and would blacken 12 bits in 16 or a picture drawn in alpha.
    pixels = tf.cond(
        plain,
        lambda: tf.io.decode_png(encoded, 3),
        lambda: tf.numpy_function(lambda data: np.asarray(open_rgb(data)), [encoded], tf.uint8),
    )
    return tf.io.encode_jpeg(pixels)


def _random_crop(encoded: Any, size: int) -> Any:
    corner, extent, _ = tf.image.sample_distorted_bounding_box(
        tf.image.extract_jpeg_shape(encoded),
        tf.zeros([1, 0, 4]),
        min_object_covered=0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    crop = tf.image.decode_and_crop_jpeg(encoded, tf.concat([corner[:2], extent[:2]], 0), 3)
    return tf.image.resize(tf.image.random_flip_left_right(crop), (size, size))


def _centre_crop(encoded: Any, size: int) -> Any:
    shape = tf.image.extract_jpeg_shape(encoded)[:2]
    side = tf.maximum(tf.reduce_min(shape) * 7 // 8, 1)
    window = tf.concat([(shape - side) // 2, [side, side]], 0)
    return tf.image.resize(tf.image.decode_and_crop_jpeg(encoded, window, 3), (size, size))
