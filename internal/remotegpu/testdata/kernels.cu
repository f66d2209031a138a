// Kernels for tests. harness_test.go has their twins for the fake GPU.
#include <cstdio>

using u64 = unsigned long long;

__device__ u64 step = 7;

extern "C" __global__ void advance(u64* word, unsigned times) { *word += times * step; }

extern "C" __global__ void count(int n) {
  for (int i = 0; i < n; i++) printf("%40d\n", i);
}

// Runs until the word is set, or for about five seconds.
extern "C" __global__ void await(volatile u64* word) {
  for (const long long start = clock64(); *word == 0 && clock64() - start < 10'000'000'000;) {
  }
}
