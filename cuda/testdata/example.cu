// The kernels of the package's examples.
#include "tutti.cuh"

extern "C" __global__ void scale(float* values, float factor) { values[threadIdx.x] *= factor; }

// Each of two ranks puts the first int of its window into the second of the other's.
extern "C" __global__ void pass(tutti::Channels ch) {
  const tutti::PortChannel peer = ch.port(1 - ch.rank());
  peer.putWithSignal(/*dst=*/sizeof(int), /*src=*/0, sizeof(int));
  peer.wait();
}

extern "C" __global__ void squares(tutti::Queue q) {
  for (tutti::u64 i = 1; i <= 3; i++) q.push({i, i * i});
}
