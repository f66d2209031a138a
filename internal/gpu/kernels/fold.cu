// The kernels behind every collective: each folds some sources, from left to right, into some destinations.
// They give the bits that internal/reduce gives. Row y of the grid does move y of the launch.

#include "flags.cuh"

using u8 = unsigned char;
using u16 = unsigned short;

// These mirror internal/elem.
enum Type : u8 { Float16 = 7, BFloat16 = 8, Float32 = 9, Float8E4M3 = 13, Float8E5M2 = 14 };
enum Op : u8 { Sum = 1, Prod, Min, Max, Avg, And, Or, Xor };

// These mirror kernels.BarrierState, kernels.Barrier and kernels.Work.
struct BarrierState {
  u64 reached[32];
  BarrierState* peers[32];
};

struct Barrier {
  BarrierState* state;  // null for no barrier
  u64 number;
  const volatile u64* hold;
  u64 dst, src;
  u32 bytes;
  u16 me, ranks;
};

struct Work {
  u64* abort_flag;  // the launch moves nothing if this holds key
  u64 key;
  u32 divide;
  u16 sources, destinations;
  Type in, out;
  Op op;
  bool is_signed, scalar;
  Barrier barrier;
  Ending ending;
  u64 words[113];  // for each move: its count, its sources, its destinations
};

// A Chunk is what one thread moves at once.
template <class T>
union Chunk {
  uint4 raw;
  T at[16 / sizeof(T)];
};

__device__ __noinline__ uint4 load_ragged(u64 p, u32 bytes) {
  if ((p | bytes) % 4 == 0) {
    const u32* w = (const u32*)p;
    return {w[0], bytes > 4 ? w[1] : 0, bytes > 8 ? w[2] : 0, bytes > 12 ? w[3] : 0};
  }
  unsigned __int128 v = 0;
#pragma unroll 1
  while (bytes--) v = v << 8 | ((const u8*)p)[bytes];
  return {u32(v), u32(v >> 32), u32(v >> 64), u32(v >> 96)};
}

__device__ __noinline__ void store_ragged(u64 p, u32 bytes, uint4 v) {
  const u32 step = (p | bytes) % 4 == 0 ? 4 : 1;
#pragma unroll 1
  for (u32 i = 0; i < bytes; i += step) {
    u32 word = i < 8 ? (i < 4 ? v.x : v.y) : (i < 12 ? v.z : v.w);
    if (step == 4) *(u32*)(p + i) = word;
    else *(u8*)(p + i) = word >> i % 4 * 8;
  }
}

__device__ uint4 load(u64 p, u32 bytes) {
  return bytes == 16 && p % 16 == 0 ? *(const uint4*)p : load_ragged(p, bytes);
}

__device__ void store(u64 p, u32 bytes, uint4 v) {
  if (bytes == 16 && p % 16 == 0) *(uint4*)p = v;
  else store_ragged(p, bytes, v);
}

// The first block copies and signals, and all blocks wait. None depends on any but the first, so a grid of any size will
// do. After a failure the host ends the wait, through a word of its own memory, which is too slow to read at each poll.
// A block that finds the abort flag set waits for that alone, and so holds the stream.
__device__ bool meet(const Work& w) {
  const Barrier& b = w.barrier;
  const u32 mine = threadIdx.x;
  bool open = __ldg(w.abort_flag) != w.key;
  BarrierState* peer = nullptr;
  if (blockIdx.x == 0 && blockIdx.y == 0) {
    if (mine < b.ranks) peer = b.state->peers[mine];
    for (u32 at = 16 * mine; at < b.bytes; at += 16 * blockDim.x) {
      const u32 n = min(b.bytes - at, 16u);
      const uint4 data = load(b.src + at, n);
      if (open) store(b.dst + at, n, data);
    }
  }
  open = __syncthreads_and(open);
  if (peer && open) write({peer->reached + b.me, b.number});
  bool released = false;
  if (mine < b.ranks) {
    for (u32 polls = 1; !released && !(reached({b.state->reached + mine, b.number}) && open); polls++) {
      released = polls % 1024 == 0 && *b.hold > 1;
    }
  }
  if (released) *w.abort_flag = w.key;  // or later launches would fill slots that peers still read
  return !__syncthreads_or(released);
}

// A format F says how F::N elements are decoded, combined and encoded, and how many bytes one takes.
template <class F>
__device__ void fold(const Work& w) {
  const u64* move = w.words + blockIdx.y * (1 + w.sources + w.destinations);
  const u64 count = move[0], *src = move + 1, *dst = src + w.sources;
  const u32 in = F::size(w.in), out = F::size(w.out);
  const u64 stride = u64(gridDim.x) * blockDim.x * F::N;
  for (u64 at = (u64(blockIdx.x) * blockDim.x + threadIdx.x) * F::N; at < count; at += stride) {
    const u32 n = min(count - at, u64(F::N));
    uint4 first = load(src[0] + at * in, n * in), next = first;
    if (w.sources > 1) next = load(src[1] + (w.scalar ? 0 : at * in), n * in);
    F sum(w, first);
#pragma unroll 1
    for (u32 s = 2; s <= w.sources; s++) {
      const uint4 now = next;
      if (s < w.sources) next = load(src[s] + at * in, n * in);  // keeps two loads in flight
      sum.combine(w, F(w, now));
    }
    const uint4 result = sum.finish(w);
#pragma unroll 1
    for (u32 d = 0; d < w.destinations; d++) store(dst[d] + at * out, n * out, result);
  }
}

#define EACH(statement) \
  _Pragma("unroll") for (int i = 0; i < N; i++) { statement; }

struct Bytes {
  static constexpr int N = 16;
  uint4 raw;
  __device__ static u32 size(Type) { return 1; }
  __device__ Bytes(const Work&, uint4 raw) : raw(raw) {}
  __device__ void combine(const Work&, Bytes) {}
  __device__ uint4 finish(const Work&) { return raw; }
};

// Integers serves the signed type of T's width too. Word is T, or u32 if that is wider.
template <class T, class Word>
struct Integers {
  static constexpr int N = 16 / sizeof(T);
  Chunk<T> c;
  __device__ static u32 size(Type) { return sizeof(T); }
  __device__ static T sign(const Work& w) { return T(w.is_signed) << (8 * sizeof(T) - 1); }
  __device__ Integers(const Work&, uint4 raw) : c{raw} {}

  __device__ void combine(const Work& w, Integers x) {
    if (w.op >= And) return combine_bits(w.op, x.c.raw);
    const T flip = w.op == Max ? ~sign(w) : sign(w);  // turns either order into that of unsigned Min
    if (w.op == Prod) EACH(c.at[i] = Word(c.at[i]) * x.c.at[i])
    else if (w.op == Min || w.op == Max) EACH(if (T(x.c.at[i] ^ flip) < T(c.at[i] ^ flip)) c.at[i] = x.c.at[i])
    else EACH(c.at[i] += x.c.at[i])
  }

  __device__ void combine_bits(Op op, uint4 x) {
    const u32 both = op == Xor ? 0 : ~0u, one = op == And ? 0 : ~0u;
    const auto f = [=](u32 a, u32 b) { return (a & b & both) | ((a ^ b) & one); };
    c.raw = {f(c.raw.x, x.x), f(c.raw.y, x.y), f(c.raw.z, x.z), f(c.raw.w, x.w)};
  }

  __device__ uint4 finish(const Work& w) {
    if (w.divide > 1) EACH(const bool minus = c.at[i] & sign(w);
                           const T q = Word(T(minus ? -c.at[i] : c.at[i])) / w.divide; c.at[i] = minus ? -q : q)
    return c.raw;
  }
};

__device__ float either(float a, float b) { return __uint_as_float(__float_as_uint(a) | __float_as_uint(b)); }
__device__ double either(double a, double b) {
  return __longlong_as_double(__double_as_longlong(a) | __double_as_longlong(b));
}

// least passes NaN on and puts -0 below +0: where neither is smaller, or-ing the bits does both.
template <class T>
__device__ T least(T a, T b) {
  return a < b ? a : b < a ? b : either(a, b);
}

// Floats holds the arithmetic that all floating-point formats share.
template <class T, int Count>
struct Floats {
  static constexpr int N = Count;
  T at[N];

  __device__ void combine(const Work& w, const Floats& x) {
    const T flip = w.op == Max ? -1 : 1;
    if (w.op == Prod) EACH(at[i] *= x.at[i])
    else if (w.op == Min || w.op == Max) EACH(at[i] = flip * least(flip * at[i], flip * x.at[i]))
    else EACH(at[i] += x.at[i])
  }

  __device__ void divide(const Work& w) {
    if (w.divide > 1) EACH(at[i] /= T(w.divide))
  }
};

// A codec converts between the bits of a type and its accumulator, rounding to even. It yields the canonical NaN.
struct Double {
  using Bits = u64;
  __device__ static double value(u64 b) { return __longlong_as_double(b); }
  __device__ static u64 bits(double f) { return f != f ? 0x7FF8000000000000 : __double_as_longlong(f); }
};

struct Single {
  using Bits = u32;
  __device__ static float value(u32 b) { return __uint_as_float(b); }
  __device__ static u32 bits(float f) { return f != f ? 0x7FC00000 : __float_as_uint(f); }
};

__device__ u32 shift_to_even(u32 x, u32 n) { return (x + (1u << (n - 1)) - 1 + (x >> n & 1)) >> n; }

struct Brain {
  using Bits = u16;
  __device__ static float value(u16 b) { return __uint_as_float(u32(b) << 16); }
  __device__ static u16 bits(float f) { return f != f ? 0x7FC0 : shift_to_even(__float_as_uint(f), 16); }
};

struct Half {
  using Bits = u16;
  __device__ static float value(u16 b) {
    float f;
    asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(b));
    return f;
  }
  __device__ static u16 bits(float f) {
    u16 b;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(b) : "f"(f));
    return f != f ? 0x7E00 : b;
  }
};

// Both 8-bit floats are halves with bits left out. E4M3 has no infinity, and saturates.
struct Quarter {
  __device__ static float value(Type t, u8 b) {
    if (t == Float8E5M2) return Half::value(b << 8);
    return (b & 0x7F) == 0x7F ? Half::value(0x7E00) : 256 * Half::value((b & 0x80) << 8 | (b & 0x7F) << 7);
  }
  __device__ static u8 bits(Type t, float f) {
    const bool e5 = t == Float8E5M2;
    const u32 dropped = e5 ? 21 : 20, rebias = e5 ? 112 : 120, limit = e5 ? 0x7C : 0x7E;
    const u32 all = __float_as_uint(f), magnitude = all & 0x7FFFFFFF, e = magnitude >> 23;
    const u32 rounded = e > rebias ? shift_to_even(magnitude - (rebias << 23), dropped)
                                   : shift_to_even((magnitude & 0x7FFFFF) | 0x800000, min(dropped + 1 + rebias - e, 25));
    return f != f ? 0x7F : all >> 31 << 7 | min(rounded, limit);
  }
};

// Plain reads and writes the one type of codec C.
template <class C, class T, int Count = 16 / sizeof(typename C::Bits)>
struct Plain : Floats<T, Count> {
  static constexpr int N = Count;
  __device__ static u32 size(Type) { return sizeof(typename C::Bits); }
  __device__ Plain(const Work&, uint4 raw) {
    const Chunk<typename C::Bits> c{raw};
    EACH(this->at[i] = C::value(c.at[i]))
  }
  __device__ uint4 finish(const Work& w) {
    this->divide(w);
    Chunk<typename C::Bits> c;
    EACH(c.at[i] = C::bits(this->at[i]))
    return c.raw;
  }
};

// Mixed reads and writes any floats up to float32: the 8-bit ones, and partial results that are kept wide.
struct Mixed : Floats<float, 4> {
  __device__ static u32 size(Type t) { return t == Float32 ? 4 : t < Float32 ? 2 : 1; }

  __device__ Mixed(const Work& w, uint4 raw) {
    if (w.in == Float32) EACH(at[i] = Single::value(Chunk<u32>{raw}.at[i]))
    else if (w.in == Float16) EACH(at[i] = Half::value(Chunk<u16>{raw}.at[i]))
    else if (w.in == BFloat16) EACH(at[i] = Brain::value(Chunk<u16>{raw}.at[i]))
    else EACH(at[i] = Quarter::value(w.in, raw.x >> 8 * i))
  }

  __device__ uint4 finish(const Work& w) {
    divide(w);
    if (w.out == Float32) return {Single::bits(at[0]), Single::bits(at[1]), Single::bits(at[2]), Single::bits(at[3])};
    Chunk<u16> c{};
    if (w.out == Float16) EACH(c.at[i] = Half::bits(at[i]))
    else if (w.out == BFloat16) EACH(c.at[i] = Brain::bits(at[i]))
    else EACH(c.at[i / 2] |= Quarter::bits(w.out, at[i]) << i % 2 * 8)
    return c.raw;
  }
};

template <class F>
__device__ void run(const Work& w) {
  if (w.barrier.state ? meet(w) : __ldg(w.abort_flag) != w.key) fold<F>(w);
  end(w.ending);
}

// The bounds keep a thread to 40 registers, so that a multiprocessor holds 1,536.
#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(768, 2) name(const __grid_constant__ Work w) { run<__VA_ARGS__>(w); }

KERNEL(fold_copy, Bytes)
KERNEL(fold_int8, Integers<u8, u32>)
KERNEL(fold_int16, Integers<u16, u32>)
KERNEL(fold_int32, Integers<u32, u32>)
KERNEL(fold_int64, Integers<u64, u64>)
KERNEL(fold_float16, Plain<Half, float>)
KERNEL(fold_bfloat16, Plain<Brain, float>)
KERNEL(fold_float32, Plain<Single, float>)
KERNEL(fold_float64, Plain<Double, double>)
KERNEL(fold_mixed, Mixed)
