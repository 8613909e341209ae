"""The `openvino` device: the artifact's networks, compiled for this processor by OpenVINO."""
