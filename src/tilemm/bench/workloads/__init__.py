"""Suites of real workloads: functions of torch tensors, run as they are, compiled and fused.

Each suite is a module here with a list `WORKLOADS`. All of them need torch, so they are imported on demand.
"""

SUITES = ("layers",)
