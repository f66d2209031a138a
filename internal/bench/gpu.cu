// The kernels of tutti bench fifo and tutti bench channel.
#include "tutti.cuh"

using tutti::u64;

extern "C" __global__ void nothing() {}

// Each thread pushes its index with each number from first on.
extern "C" __global__ void push(tutti::Queue q, u64 first, u64 count, bool wait) {
  for (u64 i = first; i < first + count; i++) {
    const u64 ticket = q.push({threadIdx.x, i});
    if (wait && !q.wait(ticket)) return;
  }
}

// Ranks 0 and 1 take turns. The window is a count of wrong values, a word of padding, a source and a destination.
// A message's last word is the number of its trip.
extern "C" __global__ void trips(tutti::Channels ch, u64 first, u64 count, u64 bytes) {
  const tutti::PortChannel port = ch.port(1 - ch.rank());
  const u64 src = 16, dst = src + bytes;
  for (u64 turn = 2 * first; turn < 2 * (first + count); turn++) {
    if (turn % 2 != ch.rank()) {
      if (!port.wait()) return;
      if (bytes && *ch.at<u64>(dst + bytes - 8) != turn) ++*ch.at<u64>(0);
    } else if (bytes) {
      *ch.at<u64>(src + bytes - 8) = turn;
      port.putWithSignal(dst, src, bytes);
    } else {
      port.signal();
    }
  }
}
