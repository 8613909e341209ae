"""The two parts of the config, each of which upstream accepts under either of two names."""

from oar_runtime.config import Config


def text_config(root: Config) -> Config:
    """The language model's part."""
    return _part(root, "text_config", "language_model_config")


def vision_config(root: Config) -> Config:
    """The vision tower's part."""
    return _part(root, "vision_config", "vision_model_config")


def _part(root: Config, name: str, other: str) -> Config:
    return root.section(other if root.get(other, None) and not root.get(name, None) else name)
