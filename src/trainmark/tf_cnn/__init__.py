"""A drop-in for tf_cnn_benchmarks. It only translates: Params to a Spec, and events to lines."""
