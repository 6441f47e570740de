import pytest

from fednas.errors import OUT_OF_MEMORY, ClientError


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "FIND was unable to find an engine to execute this computation",
        "GET was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
    ],
)
def test_each_way_of_saying_that_a_gpu_is_full_counts_as_a_shortage(message):
    """A pool goes on with fewer workers when it reads OUT_OF_MEMORY in an error."""
    error = RuntimeError(f"{message}\nCompile with `TORCH_USE_CUDA_DSA` for more.")
    advice = str(ClientError.caused_by(error, "east", 3))
    assert advice.endswith(f"{OUT_OF_MEMORY} The error was: {message}.")


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("CUDA error: an illegal memory access was encountered", "FEDNAS_TRACEBACK"),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "FEDNAS_TRACEBACK"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "exclusive mode"),
    ],
)
def test_other_errors_of_a_gpu_are_no_shortage(message, advice):
    error = str(ClientError.caused_by(RuntimeError(message), "east", 3))
    assert advice in error
    assert OUT_OF_MEMORY not in error
