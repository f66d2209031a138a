"""What PyTorch can do on the fake GPU, which has fake.c and none of PyTorch's kernels."""

import os

import torch
import torch.cuda._utils
import torch.utils.cpp_extension

torch.utils.cpp_extension.CUDA_HOME = os.getcwd()  # the kernel below includes no header

assert torch.cuda.is_available() and torch.cuda.device_count() == 2
assert torch.cuda.get_device_capability(1)[0] == 9
assert torch.backends.cudnn.version() >= 90000

a, w, bias = torch.arange(32.0).reshape(4, 8), torch.arange(48.0).reshape(6, 8), torch.arange(6.0)
on_gpu = [t.cuda() for t in (a, w, bias)]
torch.cuda.synchronize()
assert torch.equal((on_gpu[0] @ on_gpu[1].T).cpu(), a @ w.T)
assert torch.equal(torch.nn.functional.linear(*on_gpu).cpu(), a @ w.T + bias)

# NVRTC and the profiler both ask the driver for its private interfaces.
with torch.profiler.profile():
    assert "fill" in torch.cuda._utils._nvrtc_compile("__global__ void fill() {}", "fill", "90", auto_pch=False)[1]

try:
    torch.empty(1 << 40, device="cuda")
    raise AssertionError("the GPU has no such memory")
except torch.OutOfMemoryError:
    pass

try:
    torch.fft.rfft(on_gpu[2])
    raise AssertionError("there is no cuFFT")
except RuntimeError as error:
    assert "cuFFT" in str(error), error

with open("/proc/self/maps") as maps:
    assert all("/remote/" in line for line in maps if "/libcuda.so" in line)

print("waiting: for the loss of the server", flush=True)
input()
try:
    (on_gpu[0] @ on_gpu[1].T).cpu()
    raise AssertionError("there is no server")
except RuntimeError:
    pass
