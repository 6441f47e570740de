"""Running an ONNX file on the CPU with ONNX Runtime, and timing it."""

import os
import time
from statistics import median
from typing import Any

import numpy as np

from fednas.models.onnx_file import INPUT

# A timing goes on until it has both this many runs and this many seconds.
MIN_RUNS = 9
ENOUGH_SECONDS = 0.2


def session(content: bytes, threads: int = 1) -> Any:
    """Load the bytes of an ONNX file into a CPU session of `threads` threads, telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # which it reads as it is imported
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4  # quiet, since its errors are also raised
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def latency_ms(content: bytes) -> float:
    """Measure an ONNX file's median milliseconds for one image, on one thread, from its bytes."""
    runtime = session(content)
    shape = 1, *runtime.get_inputs()[0].shape[1:]
    image = np.random.default_rng(0).standard_normal(shape, np.float32)
    seconds: list[float] = []
    while len(seconds) < MIN_RUNS or sum(seconds) < ENOUGH_SECONDS:
        started = time.perf_counter()
        runtime.run(None, {INPUT: image})
        seconds.append(time.perf_counter() - started)
    return round(1000 * median(seconds), 3)
