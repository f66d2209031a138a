// CUDA 13 has other numbers for these.
static bool is_bad_shape(cudaError_t error) { return error == (CUDART_VERSION < 13000 ? cudaErrorInvalidConfiguration : cudaErrorInvalidValue); }
static bool is_no_kernel(cudaError_t error) { return error == (CUDART_VERSION < 13000 ? cudaErrorInvalidDeviceFunction : cudaErrorInvalidResourceHandle); }

static void kernels() {
	int *a = on_gpu(1), *b = on_gpu(0), factor = 5, count = N, blocks;
	void *args[] = {&b, &a, &factor, &count};
	SHOW(cudaLaunchKernel((void *)scale, 4, 256, args, 0, 0));
	SHOW(gpu_sum(b));

	cudaLaunchConfig_t config = {};
	config.gridDim = 2, config.blockDim = 512;
	SHOW(cudaLaunchKernelEx(&config, scale, a, b, -2, count));
	SHOW(gpu_sum(a));

	SHOW(is_bad_shape(cudaLaunchKernel((void *)scale, 0, 1, args, 0, 0)));
	SHOW(is_bad_shape(cudaLaunchKernel((void *)scale, 1, 1025, args, 0, 0)));
	SHOW(is_bad_shape(cudaLaunchKernel((void *)scale, 1, dim3(32, 32, 2), args, 0, 0)));
	SHOW(is_bad_shape(cudaLaunchKernel((void *)scale, dim3(1, 65536), 1, args, 0, 0)));
	SHOW(cudaLaunchKernel((void *)scale, 1, 1, args, 50000, 0));
	SHOW(is_no_kernel(cudaLaunchKernel((void *)kernels, 1, 1, args, 0, 0)));
	SHOW(cudaLaunchKernel(NULL, 1, 1, args, 0, 0));
	SHOW(cudaLaunchCooperativeKernel((void *)scale, 1 << 20, 256, args, 0, 0));

	cudaFuncAttributes attributes;
	SHOW(cudaFuncSetAttribute(scale, cudaFuncAttributeMaxDynamicSharedMemorySize, 50000));
	SHOW(cudaLaunchKernel((void *)scale, 1, 1, args, 50000, 0));
	OK(cudaFuncSetAttribute(scale, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
	OK(cudaFuncGetAttributes(&attributes, scale));
	SHOW(attributes.nonPortableClusterSizeAllowed);
	SHOW(attributes.clusterSchedulingPolicyPreference);
	SHOW(attributes.maxThreadsPerBlock);
	SHOW(attributes.maxDynamicSharedSizeBytes);
	SHOW(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, scale, 256, 0));
	SHOW(blocks > 0);
	SHOW(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(&blocks, scale, 256, 0, cudaOccupancyDefault));
	SHOW(cudaFuncSetCacheConfig(scale, cudaFuncCachePreferShared));
	SHOW(is_no_kernel(cudaFuncGetAttributes(&attributes, (void *)kernels)));
	SHOW(gpu_sum(b));
}

static void variables() {
	int value, list[4] = {1, 2, 3, 4}, *address;
	size_t size;
	cudaStream_t s = stream();
	SHOW(cudaMemcpyFromSymbol(&value, total, sizeof value));
	SHOW(value);
	SHOW(cudaMemcpyToSymbol(steps, list, sizeof list));
	OK(cudaDeviceSynchronize());
	advance<<<1, 1, 0, s>>>();
	SHOW(cudaMemcpyToSymbolAsync(steps, list + 2, 4, 12, cudaMemcpyHostToDevice, s));
	advance<<<1, 1, 0, s>>>();
	SHOW(cudaMemcpyFromSymbolAsync(&value, total, 4, 0, cudaMemcpyDeviceToHost, s));
	OK(cudaStreamSynchronize(s));
	SHOW(value);

	OK(cudaGetSymbolAddress((void **)&address, total));
	times(10, address, address, 0, 1);
	SHOW(gpu_sum(address, 1));
	OK(cudaGetSymbolSize(&size, steps));
	SHOW(size);
	SHOW(cudaMemcpyToSymbol(steps, list, 8, 12));
	SHOW(cudaMemcpyToSymbol(steps, list, 4, 0, cudaMemcpyDeviceToHost));
	SHOW(cudaMemcpyToSymbol(value, list, 4));
	SHOW(cudaFree(address));
}

// What follows needs a GPU, since the test device runs no real code.

template <class F> __global__ void each(int count, F f) {
	for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) f(i);
}

template <class T> __global__ void mirror_image(T *data) {
	extern __shared__ char room[];
	T *kept = (T *)room;
	kept[threadIdx.y * blockDim.x + threadIdx.x] = data[threadIdx.y * blockDim.x + threadIdx.x];
	__syncthreads();
	data[threadIdx.y * blockDim.x + threadIdx.x] = kept[blockDim.x * blockDim.y - 1 - threadIdx.y * blockDim.x - threadIdx.x];
}

__global__ void rotate(int *data, int count) {
	int i = blockIdx.x * blockDim.x + threadIdx.x, next = i < count ? data[(i + 300) % count] : 0;
	cooperative_groups::this_grid().sync();
	if (i < count) data[i] = next;
}

struct alignas(16) Table { int entries[900]; };
static __device__ unsigned long long hidden[3];

static void real_kernels() {
	int *a = on_gpu(1), *host = pinned(0), count = N;
	Table table;
	for (int i = 0; i < 900; i++) table.entries[i] = i * i;
	each<<<3, 64>>>(N, [=] __device__(int i) { a[i] += table.entries[i % 900], host[i] = -i, atomicAdd(&hidden[i % 3], i); });
	mirror_image<<<1, dim3(100, 10), N * sizeof(int)>>>(a);
	void *args[] = {&a, &count};
	SHOW(cudaLaunchCooperativeKernel((void *)rotate, 8, 128, args, 0, 0));
	SHOW(gpu_sum(a));
	SHOW(sum(host));
	unsigned long long middle;
	OK(cudaMemcpyFromSymbol(&middle, hidden, 8, 8));
	SHOW(middle);
}

struct Widest { char bytes[4096 - sizeof(int *)]; };
__global__ void last_of(Widest widest, int *dst) { *dst = widest.bytes[sizeof widest - 1]; }

static void real_parameters() {
	Widest widest = {};
	int *a = on_gpu(0);
	widest.bytes[sizeof widest - 1] = 42;
	last_of<<<1, 1>>>(widest, a);
	SHOW(cudaGetLastError());
	SHOW(gpu_sum(a, 1));
}

// Times 1,000 kernels of 100 microseconds, with a wait after each 100.
static void loop() {
	cudaStream_t s = stream();
	for (int round = 0; round < 6; round++) {
		auto start = std::chrono::steady_clock::now();
		for (int i = 1; i <= 1000; i++) {
			nap<<<1, 32, 0, s>>>(100);
			if (i % 100 == 0) OK(cudaStreamSynchronize(s));
		}
		OK(cudaGetLastError());
		std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
		if (round > 0) printf("%.2f ms\n", took.count());
	}
}
