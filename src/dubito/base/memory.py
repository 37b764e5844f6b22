"""Refusing at once what cannot fit."""

import os

import torch

from dubito.errors import InputError


def require_memory(needed: int, device: torch.device, what: str, remedy: str) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    if needed > total:
        raise InputError(
            f"{what} need {needed / 2**30:,.0f} GiB, and there are {total / 2**30:,.0f}. {remedy}"
        )
