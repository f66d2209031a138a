// The kernel that carries out the messages of an exchange, each as soon as its peer is ready, in any order.
//
// Every block copies its share of every piece, and the last one through with a piece writes its flags. Only the next
// piece of that message waits for this. The host ends the other waits by raising their flags.

#include "flags.cuh"

// These mirror kernels.Transfer and kernels.Transfers.
struct Transfer {
  Flag wait;
  u64 dst, src, bytes, length;
  u32 pieces;
  unsigned short dst_slots, src_slots;
  Flag signal, writes[3];
};

struct Counters {
  u32 blocks, piece;
};

struct Transfers {
  u64* abort_flag;  // nothing is copied once this holds key
  u64 key;
  Counters* counters;  // one for each transfer, which is zero between launches
  Ending ending;
  Transfer* table;
  u32 listed, count;
  Transfer list[32];
};

struct Piece {
  u64 dst, src, bytes;
};

__device__ Piece piece_of(const Transfer& t, u32 k) {
  const u64 at = min(k * t.length, t.bytes);
  return {t.dst + (t.dst_slots ? k % t.dst_slots * t.length : at), t.src + (t.src_slots ? k % t.src_slots * t.length : at),
          min(t.bytes - at, t.length)};
}

// copy moves whole words from the byte at done on, and returns where they end.
template <class Word>
__device__ u64 copy(const Piece& t, u64 done) {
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

// finish counts this block out of piece k.
__device__ void finish(const Transfer& t, u32 k, Counters* c) {
  __threadfence_system();
  if (!is_last(&c->blocks)) return;
  if (k + 1 < t.pieces) write({t.signal.at, t.signal.value + k});
  else write(t.writes[0]), write(t.writes[1]), write(t.writes[2]);
  __threadfence();
  *(volatile u32*)&c->piece = (k + 1) % t.pieces;
}

__device__ __forceinline__ void run(const Transfers& w, const Transfer* list) {
  extern __shared__ u32 next[];  // for each transfer, this block's piece
  __shared__ u64 found;
  const u32 mine = threadIdx.x;
  for (u32 i = mine; i < w.count; i += blockDim.x) next[i] = 0;
  // In each turn, each of the first 64 threads looks after one transfer.
  for (u32 left = w.count, first = 0; left; first = first + 64 < w.count ? first + 64 : 0) {
    if (mine == 0) found = 0;
    __syncthreads();
    const u32 i = first + mine, k = mine < 64 && i < w.count ? next[i] : ~0u;
    const bool due = k != ~0u && k < list[i].pieces && (k == 0 || *(volatile u32*)&w.counters[i].piece == k) &&
                     reached({list[i].wait.at, list[i].wait.value + k});
    if (due) atomicOr(&found, 1ull << mine);
    __syncthreads();
    const u64 ready = found;
    if (!ready) {
      __nanosleep(200);
    } else if (*(volatile u64*)w.abort_flag != w.key) {
#pragma unroll 1
      for (u64 set = ready; set; set &= set - 1) {
        const u32 j = first + __ffsll(set) - 1;
        const Piece p = piece_of(list[j], next[j]);
        copy<unsigned char>(p, copy<u32>(p, copy<uint4>(p, 0)));
      }
    }
    __syncthreads();
    if (due) finish(list[i], next[i]++, w.counters + i);
    left -= __syncthreads_count(due && k + 1 == list[i].pieces);
  }
  end(w.ending);
}

// There are two calls because nvcc 12.0, given a pointer to either list, always reads the one in the parameters.
extern "C" __global__ void __launch_bounds__(512) transfer(const __grid_constant__ Transfers w) {
  if (w.count == 0) {
    if (threadIdx.x < w.listed) w.table[threadIdx.x] = w.list[threadIdx.x];
  } else if (w.table) {
    run(w, w.table);
  } else {
    run(w, w.list);
  }
}
