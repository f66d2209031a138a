// Kernels for tests. kernels.go has their twins for the fake GPU.
#include "tutti.cuh"

using tutti::u32;
using tutti::u64;

// Each thread pushes its index with each number below count. It waits for every so many, if that is not zero.
extern "C" __global__ void produce(tutti::Queue q, u64 count, u64 every) {
  for (u64 i = 0; i < count; i++) {
    const u64 ticket = q.push({blockIdx.x * blockDim.x + threadIdx.x, i});
    if (every && i % every == 0 && !q.wait(ticket)) return;
  }
}

struct Step {
  enum : u64 { Put, Signal, PutWithSignal, Flush, Wait, Set, Move, Store, MemorySignal, MemoryWait, PutPacket, WaitPacket } op;
  u64 peer, dst, src, size;
};

// One thread follows the steps, until a wait fails. Set, Move and Store are on single words; Set's value is size.
extern "C" __global__ void script(tutti::Channels ch, const Step* steps, u64 count) {
  bool ok = true;
  for (u64 i = 0; i < count && ok; i++) {
    const Step s = steps[i];
    const tutti::PortChannel port = ch.port(s.peer);
    const tutti::MemoryChannel memory = ch.memory(s.peer);
    switch (s.op) {
      case Step::Put: port.put(s.dst, s.src, s.size); break;
      case Step::Signal: port.signal(); break;
      case Step::PutWithSignal: port.putWithSignal(s.dst, s.src, s.size); break;
      case Step::Flush: ok = port.flush(); break;
      case Step::Wait: ok = port.wait(); break;
      case Step::Set: *ch.at<u64>(s.dst) = s.size; break;
      case Step::Move: *ch.at<u64>(s.dst) = *ch.at<u64>(s.src); break;
      case Step::Store: *memory.at<u64>(s.dst) = *ch.at<u64>(s.src); break;
      case Step::MemorySignal: memory.signal(); break;
      case Step::MemoryWait: ok = memory.wait(); break;
      case Step::PutPacket: memory.putPacket(s.dst, *ch.at<u64>(s.src), s.size); break;
      case Step::WaitPacket: ok = memory.waitPacket(s.src, ch.at<u64>(s.dst), s.size); break;
    }
  }
}

// Stops the GPU.
extern "C" __global__ void crash() { __trap(); }

// Passes a value through the last byte of so much dynamic shared memory.
extern "C" __global__ void roomy(u32* out, u32 bytes) {
  extern __shared__ volatile unsigned char room[];
  room[bytes - 1] = 7;
  *out = room[bytes - 1];
}

// Takes as many bytes of parameters as any kernel may.
struct Words {
  u64 at[511];
};
extern "C" __global__ void wordy(u64* out, Words words) { *out = words.at[510]; }
