// The kernel that carries out the messages of an exchange, each as soon as its peer is ready, in any order.
//
// Every block copies its share of every message, and the last one through with a message writes its flags. So no
// block waits for another, and a grid of any size will do. The host ends the waits by raising their flags.

#include "flags.cuh"

// These mirror kernels.Transfer and kernels.Transfers.
struct Transfer {
  Flag wait;
  u64 dst, src, bytes;
  Flag writes[2];
};

constexpr u32 kMost = 48;

struct Transfers {
  u64* abort_flag;  // nothing is copied once this holds key
  u64 key;
  u32* counters;  // kMost, which are zero between launches
  Ending ending;
  u64 count;
  Transfer list[kMost];
};

// copy moves whole words from the byte at done on, and returns where they end.
template <class Word>
__device__ u64 copy(const Transfer& t, u64 done) {
  if ((t.dst | t.src) % sizeof(Word)) return done;
  Word* dst = (Word*)(t.dst + done);
  const Word* src = (const Word*)(t.src + done);
  const u64 count = (t.bytes - done) / sizeof(Word), stride = u64(gridDim.x) * blockDim.x;
  u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  for (; i + 3 * stride < count; i += 4 * stride) {
    const Word a = src[i], b = src[i + stride], c = src[i + 2 * stride], d = src[i + 3 * stride];
    dst[i] = a, dst[i + stride] = b, dst[i + 2 * stride] = c, dst[i + 3 * stride] = d;
  }
#pragma unroll 1
  for (; i < count; i += stride) dst[i] = src[i];
  return done + count * sizeof(Word);
}

extern "C" __global__ void __launch_bounds__(512) transfer(const __grid_constant__ Transfers w) {
  __shared__ u64 found;
  const u32 mine = threadIdx.x;  // each of the first threads looks after one message
  for (u64 pending = (1ull << w.count) - 1; pending;) {
    if (mine == 0) found = 0;
    __syncthreads();
    if (mine < kMost && pending >> mine & 1 && reached(w.list[mine].wait)) atomicOr(&found, 1ull << mine);
    __syncthreads();
    const u64 ready = found;
    if (!ready) {
      __nanosleep(200);
    } else if (*(volatile u64*)w.abort_flag != w.key) {
#pragma unroll 1
      for (u64 set = ready; set; set &= set - 1) {
        const Transfer& t = w.list[__ffsll(set) - 1];
        copy<unsigned char>(t, copy<u32>(t, copy<uint4>(t, 0)));
      }
    }
    __syncthreads();
    if (mine < kMost && ready >> mine & 1) {
      __threadfence_system();
      if (is_last(w.counters + mine)) write(w.list[mine].writes[0]), write(w.list[mine].writes[1]);
    }
    pending &= ~ready;
  }
  end(w.ending);
}
