"""Every kernel's cases, for the tests and for tools/gpu_check.py."""

from . import delta_net_cases, expert_cases, fused_cases, kernel_cases

GROUPS = kernel_cases.GROUPS | delta_net_cases.GROUPS | expert_cases.GROUPS | fused_cases.GROUPS
TIMED = (
    delta_net_cases.timed_cases,
    expert_cases.timed_cases,
    fused_cases.timed_cases,
)  # at the published sizes, by title
