"""What the commands of a study import on first use. The process that they fork from imports it."""

import gc

import numba  # noqa: F401
import peft  # noqa: F401
import timm  # noqa: F401
from PIL import Image

import fednas.cli.summary
import fednas.models.onnx_file
import fednas.study.coordinator
import fednas.study.joining  # noqa: F401
from fednas.config import composed

Image.init()
composed([])  # loads Hydra's plugins and its grammar
gc.freeze()  # a collection in a forked process would copy all these pages
