"""What the commands of a study import on first use. The process that they fork from imports it."""

import gc
from importlib import import_module

from PIL import Image

import fednas.study.participant  # noqa: F401
from fednas.config import composed
from fednas.site.messages import TASK_TYPES

KINDS_THAT_A_SITE_KNOWS = list(TASK_TYPES)  # before any module that a real site lacks

for name in (
    *("fednas.cli.summary", "fednas.study.coordinator", "fednas.study.joining"),
    *("fednas.models.onnx_file", "tests.study.studies"),
    *("numba", "peft", "sklearn.metrics", "timm", "torchvision"),
):
    import_module(name)
Image.init()
composed([])  # loads Hydra's plugins and its grammar
gc.freeze()  # a collection in a forked process would copy all these pages
