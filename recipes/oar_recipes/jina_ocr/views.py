"""The sizes of jina-ocr's two views, on which its network and its processor must agree."""

from dataclasses import dataclass

from oar_runtime.config import Config

PATCH = 16
CELL = 4 * PATCH  # the pixels along one side of a feature


@dataclass(frozen=True)
class Views:
    """The sides of the global view and of a tile."""

    whole: int  # the side of the global view, in pixels
    tile: int

    @classmethod
    def read(cls, preprocessor: Config) -> "Views":
        preprocessor.expect("crop_mode", True)
        sides = {
            key: preprocessor.size(key, side) for key, side in (("base_size", 1024), ("image_size", 640))
        }
        for key, side in sides.items():
            if side % CELL:
                raise preprocessor.wrong(key, f"a multiple of {CELL}")
        return cls(*sides.values())

    @property
    def whole_rows(self) -> int:
        """Lines of features, each with a line end, and then the separator."""
        side = self.whole // CELL
        return side * (side + 1) + 1
