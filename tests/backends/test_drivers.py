"""Old compilers and drivers, and contexts that are not the primary one."""

import ctypes

import numpy as np
import pytest
import torch

import tilemm as tm
from tilemm.backends.cuda import driver, nvrtc


def test_an_nvrtc_that_cannot_compile_every_kernel_is_refused(monkeypatch):
    from cuda.bindings import nvrtc as bindings

    monkeypatch.setattr(bindings, "nvrtcVersion", lambda: (0, 12, 3))
    with pytest.raises(tm.DeviceError, match=r"NVRTC 12\.3 is too old"):
        nvrtc._library.__wrapped__()


@pytest.mark.gpu
def test_a_green_context_keeps_its_stream():
    cuda, device, a = driver.api(), driver.device(0), torch.zeros(256, 256, dtype=torch.float16, device="cuda")
    expected = torch.full_like(a, 256)
    assert not tm.matmul(a, a).any()
    torch.cuda.synchronize()

    def checked(returned):
        return driver.check(returned, "making a green context")

    sms = checked(cuda.cuDeviceGetDevResource(device.handle, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    parts, _, _ = checked(cuda.cuDevSmResourceSplitByCount(1, sms, 0, 16))
    description = checked(cuda.cuDevResourceGenerateDesc(parts, 1))
    green = checked(
        cuda.cuGreenCtxCreate(description, device.handle, cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    )
    checked(cuda.cuCtxPushCurrent(checked(cuda.cuCtxFromGreenCtx(green))))
    try:
        torch.cuda._sleep(100_000_000)  # on this context's own default stream
        got = tm.matmul(a.fill_(1), a)
        torch.cuda.synchronize()
    finally:
        cuda.cuCtxPopCurrent()
    assert torch.equal(got, expected)


@pytest.mark.gpu
def test_memory_of_another_context_is_refused():
    cuda, device = driver.api(), driver.device(0)
    create = driver.function_of_cuda_12(
        "cuCtxCreate", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint, ctypes.c_int
    )
    context = cuda.CUcontext()
    driver.check(create(context.getPtr(), None, 0, 0, int(device.handle)), "making a context")
    address = int(driver.check(cuda.cuMemAlloc(1024), "allocating"))
    cuda.cuCtxPopCurrent()

    class Foreign:
        __cuda_array_interface__ = {"shape": (4, 4), "typestr": np.dtype("f4").str, "data": (address, False)}  # noqa: RUF012

    try:
        with pytest.raises(tm.DeviceError, match="Make its context current"):
            tm.matmul(Foreign(), Foreign(), out=Foreign())
    finally:
        cuda.cuCtxDestroy(context)
