"""From a page to the detector's pixels, and from its outputs to regions in reading order."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from oar_runtime.config import Config
from oar_runtime.detectors import DetectorProcessor
from oar_runtime.devices.base import Device
from oar_runtime.documents.layout import Region
from oar_runtime.errors import DeviceError

from . import LABELS
from .config import read_page_size
from .resize import stretch


class V3Processor(DetectorProcessor):
    """The processor of V3, which has one default threshold for all classes."""

    def __init__(self, folder: Path) -> None:
        self.page_size = read_page_size(Config.read(folder / "preprocessor_config.json"))
        self.defaults = dict.fromkeys(LABELS, 0.3)  # as in its publisher's pipelines

    def detect(self, device: Device, image: Image.Image, thresholds: Mapping[str, float]) -> list[Region]:
        min_scores = np.array([thresholds.get(label, self.defaults[label]) for label in LABELS], np.float32)
        if "thresholds" in device.buffers:
            device.write("thresholds", min_scores)
        device.write("pixels", stretch(image, *self.page_size)[None])
        device.run("layout")
        scores, boxes, votes = outputs = [device.read(name) for name in ("scores", "boxes", "votes")]
        if not all(np.isfinite(output).all() for output in outputs):
            raise DeviceError("The layout detector gave NaN. Check its checkpoint, or use --layout none.")
        return _regions(scores, boxes * (image.size * 2), votes, min_scores)


class V2Processor(V3Processor):
    """The processor of V2, whose config has a threshold for each class."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        thresholds = Config.read(folder / "config.json").numbers("class_thresholds", len(LABELS))
        self.defaults = dict(zip(LABELS, thresholds, strict=True))


def _regions(
    scores: np.ndarray, boxes: np.ndarray, votes: np.ndarray, min_scores: np.ndarray
) -> list[Region]:
    """As many (query, class) pairs compete as there are queries, so one box may come under two labels."""
    best = np.argsort(-scores, None, kind="stable")[: len(scores)]
    pairs = zip(*np.unravel_index(best, scores.shape), strict=True)
    passed = [(query, label) for query, label in pairs if scores[query, label] >= min_scores[label]]
    passed.sort(key=lambda pair: (votes[pair[0]], pair[0]))
    return [
        Region(LABELS[label], float(scores[query, label]), tuple(boxes[query].tolist()))
        for query, label in passed
    ]
