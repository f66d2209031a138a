// The kernels of the package's examples.
#include "tutti.cuh"

extern "C" __global__ void scale(float* values, float factor) { values[threadIdx.x] *= factor; }

// Each of two ranks puts the first int of its window into the second of the other's.
extern "C" __global__ void pass(tutti::Channels ch) {
  const tutti::PortChannel peer = ch.port(1 - ch.rank());
  peer.putWithSignal(/*dst=*/sizeof(int), /*src=*/0, sizeof(int));
  peer.wait();
}

// Each of two ranks stores its first word in the other's second, and gets it back in a packet.
extern "C" __global__ void echo(tutti::Channels ch) {
  const tutti::MemoryChannel peer = ch.memory(1 - ch.rank());
  tutti::u64* words = ch.at<tutti::u64>(0);
  *peer.at<tutti::u64>(8) = words[0];
  peer.signal();
  if (!peer.wait()) return;
  peer.putPacket(/*offset=*/32, words[1], /*flag=*/1);
  peer.waitPacket(32, &words[2], 1);
}

extern "C" __global__ void squares(tutti::Queue q) {
  for (tutti::u64 i = 1; i <= 3; i++) q.push({i, i * i});
}
