// Prints what the CUDA runtime answers, in the case that its argument names. answers.txt has the answers of NVIDIA's.
// The test device has a twin, in Go, of each kernel that has a C name.
#include <cooperative_groups.h>
#include <cuda_runtime.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

static void show(const char *what, cudaError_t error) { printf("%s: %s\n", what, cudaGetErrorName(error)); }
static void show(const char *what, long long value) { printf("%s: %lld\n", what, value); }
static void must(int line, cudaError_t error) {
	if (error != cudaSuccess) printf("line %d: %s\n", line, cudaGetErrorName(error)), exit(1);
}
#define SHOW(...) show(#__VA_ARGS__, (__VA_ARGS__))
#define OK(...) must(__LINE__, (__VA_ARGS__))

extern "C" {
__device__ int total = 7;
__constant__ int steps[4];

// Passed by value, with padding.
struct Move {
	char factor;
	int **dst;
	short count;
};

__global__ void scale(int *dst, const int *src, int factor, int count) {
	int i = blockIdx.x * blockDim.x + threadIdx.x;
	if (i < count) dst[i] = src[i] * factor;
}

__global__ void scale_through(char add, Move move) {
	for (int i = 0; i < move.count; i++) (*move.dst)[i] = (*move.dst)[i] * move.factor + add;
}

__global__ void advance() { total += steps[0] + steps[3]; }
__global__ void nap(int microseconds) {
	unsigned long long start, now;
	asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
	do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
	while (now - start < microseconds * 1000ull);
}

__global__ void keep(unsigned long long *dst, unsigned long long value) { *dst = value; }

// Answers each of some questions, which are odd numbers in *turn, by adding it to the data. Gives up after a few seconds.
__global__ void converse(volatile int *turn, volatile int *data, int count, int rounds) {
	for (int question = 1; question < 2 * rounds; question += 2) {
		for (long long start = clock64(); *turn != question;)
			if (clock64() - start > 8000000000) return;
		__threadfence_system();
		for (int i = 0; i < count; i++) data[i] = data[i] + question;
		__threadfence_system();
		*turn = question + 1;
	}
}

// Gives up after a few seconds.
__global__ void await_flag(const volatile int *flag) {
	for (long long start = clock64(); !*flag && clock64() - start < 8000000000;) {}
}
}

enum { N = 1000, LONG = 30000 };

static int *on_gpu(int first, int count = N) {
	int *host = new int[count], *gpu;
	for (int i = 0; i < count; i++) host[i] = first + i;
	OK(cudaMalloc(&gpu, count * sizeof(int)));
	OK(cudaMemcpy(gpu, host, count * sizeof(int), cudaMemcpyHostToDevice));
	OK(cudaDeviceSynchronize());
	delete[] host;
	return gpu;
}

static long long sum(const int *host, int count = N) {
	long long s = 0;
	for (int i = 0; i < count; i++) s += (i % 7 + 1ll) * host[i];
	return s;
}

static long long gpu_sum(const int *gpu, int count = N) {
	int *host = new int[count];
	OK(cudaMemcpy(host, gpu, count * sizeof(int), cudaMemcpyDeviceToHost));
	long long s = sum(host, count);
	delete[] host;
	return s;
}

static int *pinned(unsigned flags, int count = N) {
	int *host;
	OK(cudaHostAlloc(&host, count * sizeof(int), flags));
	memset(host, 0, count * sizeof(int));
	return host;
}

static cudaStream_t stream(unsigned flags = cudaStreamNonBlocking) {
	cudaStream_t s;
	OK(cudaStreamCreateWithFlags(&s, flags));
	return s;
}

static cudaEvent_t event(unsigned flags = cudaEventDefault) {
	cudaEvent_t e;
	OK(cudaEventCreateWithFlags(&e, flags));
	return e;
}

static void times(int factor, int *dst, const int *src, cudaStream_t s = 0, int count = N) {
	scale<<<(count + 255) / 256, 256, 0, s>>>(dst, src, factor, count);
}

static void delay(cudaStream_t s) { nap<<<1, 1, 0, s>>>(LONG); }

static void add_one(void *host) {
	for (int i = 0; i < N; i++) ((int *)host)[i]++;
}

// CUDA loads a kernel at its first use, and that may wait for those that run.
static void load_kernels() {
	cudaFuncAttributes a;
	for (auto kernel : {(void *)scale, (void *)nap, (void *)await_flag}) OK(cudaFuncGetAttributes(&a, kernel));
}

#include "errors.cuh"
#include "graphs.cuh"
#include "kernels.cuh"
#include "memory.cuh"
#include "properties.cuh"
#include "remote.cuh"
#include "streams.cuh"

int main(int argc, char **argv) {
	setvbuf(stdout, NULL, _IOLBF, 0);
#define CASE(name) if (argc > 1 && strcmp(argv[1], #name) == 0) return name(), 0;
	CASE(devices) CASE(properties) CASE(allocation) CASE(copies) CASE(pinned_memory) CASE(mapped_memory)
	CASE(numbers_like_addresses) CASE(polling) CASE(copies_behind_a_kernel)
	CASE(streams) CASE(default_streams) CASE(events) CASE(host_functions) CASE(kernels) CASE(variables)
	CASE(threads) CASE(graphs) CASE(capture_errors) CASE(last_error) CASE(fault) CASE(reset)
	CASE(refusals) CASE(batches) CASE(lost) CASE(unreachable) CASE(quota) CASE(forked) CASE(signalled) CASE(two_gpus)
	CASE(far_ahead) CASE(error_names) CASE(real_kernels) CASE(real_parameters) CASE(loop)
	return 2;
}
