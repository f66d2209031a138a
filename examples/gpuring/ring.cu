#include "tutti.cuh"

// ring is a whole all-gather in one kernel. Each rank computes its own block of the window, and the blocks then
// travel round the ring of ranks, without a return to the host.
extern "C" __global__ void ring(tutti::Channels ch, int count) {
  const int rank = ch.rank(), size = ch.size();
  int* window = ch.at<int>(0);
  for (int i = rank * count + threadIdx.x; i < (rank + 1) * count; i += blockDim.x) window[i] = i;
  __syncthreads();  // so the put below covers what the other threads wrote
  if (threadIdx.x != 0) return;

  const tutti::PortChannel next = ch.port((rank + 1) % size), previous = ch.port((rank + size - 1) % size);
  const tutti::u64 bytes = count * sizeof(int);
  for (int step = 0; step < size - 1; step++) {
    const tutti::u64 offset = (rank + size - step) % size * bytes;
    next.putWithSignal(offset, offset, bytes);
    if (!previous.wait()) return;  // the communicator has failed
  }
}
