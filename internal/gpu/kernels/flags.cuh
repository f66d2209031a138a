// How kernels wait for flags and write them.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;

// These mirror kernels.Flag and kernels.Ending.
struct Flag {
  u64* at;  // null for none
  u64 value;
};

struct Ending {
  u32* counter;
  Flag hold, finished;
};

__device__ u64 acquire(const u64* at) {
  u64 value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}

__device__ bool reached(Flag f) { return !f.at || acquire(f.at) >= f.value; }

__device__ void write(Flag f) {
  if (f.at) asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(f.at), "l"(f.value) : "memory");
}

// is_last counts a block in, once all its threads have fenced their stores.
__device__ bool is_last(u32* counter) {
  const u32 others = gridDim.x * gridDim.y - 1;
  if (others == 0) return true;
  __threadfence();
  const bool last = atomicInc(counter, others) == others;
  __threadfence();
  return last;
}

// All threads of the grid call end. Reads of the host's memory are slow and take turns, so one thread with little other
// work makes that of the hold flag. Only this GPU reads the results on the strength of the finished flag.
__device__ void end(const Ending& e) {
  if (!e.finished.at) return;
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == blockDim.x - 1) {
    while (!reached(e.hold)) __nanosleep(1000);
  }
  __syncthreads();
  if (threadIdx.x == 0 && is_last(e.counter)) {
    __threadfence();
    *(volatile u64*)e.finished.at = e.finished.value;
  }
}
