"""Running an ONNX file, and timing it."""

import os
import time
from statistics import median
from typing import Any

import numpy as np

from fednas.models.onnx_file import INPUT

FEWEST_RUNS, ENOUGH_SECONDS = 9, 0.2


def session(content: bytes, threads: int = 1) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # which it reads as it is imported
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4  # its errors are raised too
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def latency_ms(content: bytes) -> float:
    """The median for one image, on one thread."""
    running, seconds = session(content), list[float]()
    shape = 1, *running.get_inputs()[0].shape[1:]
    image = np.random.default_rng(0).standard_normal(shape, np.float32)
    while len(seconds) < FEWEST_RUNS or sum(seconds) < ENOUGH_SECONDS:
        started = time.perf_counter()
        running.run(None, {INPUT: image})
        seconds.append(time.perf_counter() - started)
    return round(1000 * median(seconds), 3)
