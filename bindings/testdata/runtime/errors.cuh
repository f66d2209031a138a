static void devices() {
	int count, device = -1, value;
	unsigned flags;
	OK(cudaGetDeviceCount(&count));
	SHOW(cudaGetDeviceCount(NULL));
	SHOW(cudaSetDevice(count));
	SHOW(cudaSetDevice(-1));
	SHOW(cudaGetDevice(&device));
	SHOW(device);
	SHOW(cudaSetDevice(0));
	SHOW(cudaDeviceGetAttribute(&value, cudaDevAttrWarpSize, count));
	SHOW(cudaDeviceGetAttribute(&value, (cudaDeviceAttr)1000, 0));
	SHOW(cudaDeviceGetAttribute(NULL, cudaDevAttrWarpSize, 0));
	SHOW(cudaDeviceCanAccessPeer(&value, 0, count));
	char address[16];
	SHOW(cudaDeviceGetPCIBusId(address, sizeof address, 0));
	SHOW(cudaDeviceGetPCIBusId(address, sizeof address, count));
	SHOW(cudaSetDeviceFlags(cudaDeviceScheduleYield | cudaDeviceScheduleSpin));
	SHOW(cudaSetDeviceFlags(cudaDeviceScheduleYield));
	OK(cudaGetDeviceFlags(&flags));
	SHOW(flags);
	OK(cudaRuntimeGetVersion(&value));
	SHOW(value / 1000 == CUDART_VERSION / 1000);
	OK(cudaDriverGetVersion(&value));
	SHOW(value >= 12000);
	OK(cudaDeviceCanAccessPeer(&value, 0, 0));
	SHOW(value);
}

static void last_error() {
	int *a = on_gpu(1);
	SHOW(cudaGetLastError());
	cudaFree(a + 1);
	OK(cudaMemset(a, 0, 4)); // success does not clear it
	SHOW(cudaPeekAtLastError());
	std::thread([] {
		show("on another thread", cudaGetLastError());
		cudaSetDevice(-1);
	}).join();
	SHOW(cudaGetLastError());
	SHOW(cudaGetLastError());
	cudaFree(a + 1);
	cudaSetDevice(-1);
	SHOW(cudaGetLastError());
	scale<<<0, 1>>>(a, a, 1, 1);
	SHOW(cudaGetLastError() != cudaSuccess);
	SHOW(cudaDeviceSynchronize());
	SHOW((cudaError_t)12345);
	puts(cudaGetErrorString(cudaErrorMemoryAllocation));
}

// It needs no GPU.
static void error_names() {
	for (int e = 0; e <= cudaErrorUnknown; e++)
		if (const char *name = cudaGetErrorName((cudaError_t)e); strncmp(name, "cuda", 4) == 0) printf("%d is %s\n", e, name);
}

static void fault() {
	load_kernels();
	int *a = on_gpu(1), *flag = on_gpu(0, 1), value;
	cudaStream_t s = stream(), other = stream();
	cudaEvent_t e = event();
	await_flag<<<1, 1, 0, s>>>(flag);
	times(2, (int *)16, a, s);
	SHOW(cudaPeekAtLastError());
	static std::atomic<cudaError_t> told;
	OK(cudaStreamAddCallback(s, [](cudaStream_t, cudaError_t error, void *) { told = error; }, NULL, 0));
	OK(cudaMemcpyAsync(flag, a, 4, cudaMemcpyDeviceToDevice, other));
	SHOW(cudaStreamSynchronize(s));
	for (int i = 0; i < 5000 && !told; i++) std::this_thread::sleep_for(std::chrono::milliseconds(1));
	SHOW(told.load());
	SHOW(cudaGetLastError());
	SHOW(cudaGetLastError());
	SHOW(cudaStreamQuery(other));
	SHOW(cudaEventRecord(e, other));
	SHOW(cudaMemcpy(&value, a, 4, cudaMemcpyDeviceToHost));
	SHOW(cudaFree(a));
	SHOW(cudaGetLastError());
	times(2, a, a);
	SHOW(cudaGetLastError());
	std::thread([&] {
		show("another thread's last error", cudaGetLastError());
		show("another thread's call", cudaMalloc(&a, 4));
	}).join();
	SHOW(cudaGetDeviceCount(&value));
	SHOW(cudaGetDevice(&value));
}

static void reset() {
	int *a = on_gpu(1), *host = pinned(cudaHostAllocMapped), value = 1;
	OK(cudaMemcpyToSymbol(total, &value, 4));
	times(2, host, a, stream());
	SHOW(cudaDeviceReset());
	SHOW(cudaFree(a));
	OK(cudaMemcpyFromSymbol(&value, total, 4));
	SHOW(value);
	a = on_gpu(2);
	times(2, a, a, cudaStreamPerThread);
	OK(cudaStreamSynchronize(cudaStreamPerThread));
	SHOW(gpu_sum(a));
}
