"""How fast logs are read, by CPU time, and in how much memory. Each case is a fresh process."""

import json
import resource
import subprocess
import sys
import time

from harness import print_header, print_row

from trainmark.interop.logs import LogReader

MEGABYTES = 60
CHUNK_LINES = 1000
NOISE = "2021-11-08 19:19:04.512995: I tensorflow/core/gpu_device.cc:176] Created device {n}\n"
TF_CNN = "{n}\timages/sec: 215.7 +/- 1.0 (jitter = 1.4)\t7.997\n"
SPEEDOMETER = "INFO:root:Epoch[0] Batch [{n}-{m}]\tSpeed: 541.14 samples/sec\taccuracy=0.007999\n"
PYTORCH = (
    "Epoch: [0][{m}/9999999]\tTime  0.318 ( 0.345)\tData  0.042 ( 0.093)\t"
    "Loss 7.0875e+00 (7.1316e+00)\tAcc@1   0.00 (  0.00)\tAcc@5   0.00 (  0.39)\n"
)
TIME_HISTORY = (
    "I1108 19:20:42.155675 140100565358400 keras_utils.py:148] TimeHistory: 8.92 seconds, "
    "358.78 examples/second between steps {n} and {m}\n"
)
MLPERF = (
    ':::MLLOG {{"namespace": "", "time_ms": {n}, "event_type": "POINT_IN_TIME", "key": "tracked", '
    '"value": 0.5, "metadata": {{"file": "/workspace/fit.py", "lineno": 955}}}}\n'
)
# What repeats, and any --pattern.
CASES = {
    "Nothing recognised": (NOISE, None),
    "tf_cnn_benchmarks, a step in 10 lines": (NOISE * 9 + TF_CNN, None),
    "tf_cnn_benchmarks, every line": (TF_CNN, None),
    "Speedometer, every line": (SPEEDOMETER, None),
    "Speedometer in colour, with CRLF": (f"\x1b[32m{SPEEDOMETER[:-1]}\x1b[0m\r\n", None),
    "PyTorch ImageNet, every line": (PYTORCH, None),
    "TimeHistory, every line": (TIME_HISTORY, None),
    "MLPerf, every line": (MLPERF, None),
    "--pattern, every line": (SPEEDOMETER, r"Speed: (\S+)"),
    "One endless line": ("." * 80, None),
}


def measure(case, megabytes):
    text, pattern = CASES[case]
    reader, size, seconds, step = LogReader(pattern), 0, 0.0, 0
    reader.feed(b"\n" * 2**19)  # so that loading the formats is not timed
    while size < megabytes * 1e6:
        steps = range(step, step := step + CHUNK_LINES)
        chunk = "".join(text.format(n=n, m=n + 1) for n in steps).encode()
        start = time.process_time()
        reader.feed(chunk)
        seconds, size = seconds + time.process_time() - start, size + len(chunk)
    start = time.process_time()
    reader.finish()
    seconds += time.process_time() - start
    return size / 1e6 / seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_fresh_process(case, megabytes):
    return json.loads(subprocess.check_output([sys.executable, __file__, case, str(megabytes)]))


def main():
    short = MEGABYTES // 10
    print_header("Log", "MB/s", f"Peak MiB, {short} MB log", f"Peak MiB, {MEGABYTES} MB log")
    for case in CASES:
        _, short_peak = in_fresh_process(case, short)
        speed, peak = in_fresh_process(case, MEGABYTES)
        print_row(case, f"{speed:.0f}", f"{short_peak:.0f}", f"{peak:.0f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
    else:
        main()
