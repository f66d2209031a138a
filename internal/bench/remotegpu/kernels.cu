// The kernels of the remote GPU's benchmark. main_test.go has their twins for the fake GPU.
using u64 = unsigned long long;

__device__ u64 now() {
  u64 ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

// Takes so many nanoseconds, and counts itself.
extern "C" __global__ void spin(u64* count, u64 ns) {
  for (const u64 start = now(); now() - start < ns;) {
  }
  ++*count;
}
