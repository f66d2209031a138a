// The cases in which a remote GPU differs from a local one.

static void refusals() {
	int *a = on_gpu(1), *b, value;
	cudaIpcMemHandle_t handle;
	cudaGraph_t graph;
	cudaEvent_t e;
	cudaStream_t s = stream();
	SHOW(cudaMallocManaged(&b, 4));
	SHOW(cudaGetLastError());
	OK(cudaDeviceGetAttribute(&value, cudaDevAttrManagedMemory, 0));
	SHOW(value);
	SHOW(cudaIpcGetMemHandle(&handle, a));
	SHOW(cudaGraphCreate(&graph, 0));
	SHOW(cudaDeviceSetLimit(cudaLimitStackSize, 4096));
	SHOW(cudaEventCreateWithFlags(&e, cudaEventInterprocess | cudaEventDisableTiming));

	cudaLaunchAttribute window = {cudaLaunchAttributeAccessPolicyWindow};
	cudaLaunchConfig_t config = {1, 1, 0, s, &window, 1};
	SHOW(cudaLaunchKernelEx(&config, scale, a, a, 0, 1));

	OK(cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal));
	SHOW(cudaMallocAsync(&b, 4, s));
	SHOW(cudaStreamEndCapture(s, &graph));
	SHOW(gpu_sum(a, 1));
}

// Prints a line, and waits for one.
static void meet_test(const char *line) {
	printf("waiting: %s\n", line);
	if (getchar() != '\n') exit(1);
}

// Between the two meetings, nothing comes back from the server.
static void batches() {
	int *a = on_gpu(1), *b = on_gpu(0), *host = pinned(0), ones[N], value;
	for (int &one : ones) one = 1;
	times(1, a, a);
	OK(cudaDeviceSynchronize());
	meet_test("ready");

	cudaDeviceProp properties;
	cudaPointerAttributes pointer;
	cudaStream_t s = stream(), t = stream(cudaStreamDefault);
	cudaEvent_t e = event();
	OK(cudaGetDeviceProperties(&properties, 0));
	OK(cudaDeviceGetAttribute(&value, cudaDevAttrWarpSize, 0));
	OK(cudaPointerGetAttributes(&pointer, a));
	OK(cudaMemcpyAsync(a, ones, sizeof ones, cudaMemcpyHostToDevice, s));
	OK(cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal));
	times(-1, a, a, s);
	cudaGraphExec_t negate = instantiate(s);
	for (int i = 0; i < 500; i++) times(-1, a, a, s), OK(cudaGraphLaunch(negate, s));
	times(3, a, a, s);
	OK(cudaEventRecord(e, s));
	OK(cudaStreamWaitEvent(t, e));
	OK(cudaMemcpyAsync(b, a, sizeof ones, cudaMemcpyDeviceToDevice, t));
	OK(cudaMemsetAsync(b, 0, 4, cudaStreamLegacy));
	OK(cudaMemcpyAsync(host, b, sizeof ones, cudaMemcpyDeviceToHost, t));
	SHOW(cudaStreamQuery(t));
	OK(cudaEventDestroy(e));
	OK(cudaStreamDestroy(s));
	OK(cudaGetLastError());
	meet_test("queued");

	OK(cudaStreamSynchronize(t));
	SHOW(host[0]);
	SHOW(host[N - 1]);
}

static void lost() {
	int *a = on_gpu(1);
	times(2, a, a);
	meet_test("ready");
	SHOW(cudaDeviceSynchronize());
	SHOW(cudaMemset(a, 0, 4));
}

static void unreachable() {
	int count = -1, version = -1, *a;
	SHOW(cudaGetDeviceCount(&count));
	SHOW(count);
	SHOW(cudaMalloc(&a, 4));
	SHOW(cudaDriverGetVersion(&version));
	SHOW(version);
}

static void quota() {
	int *a, *b;
	size_t free, all;
	OK(cudaMemGetInfo(&free, &all));
	SHOW(all >> 20);
	OK(cudaMalloc(&a, 40 << 20));
	SHOW(cudaMalloc(&b, 40 << 20));
	OK(cudaFree(a));
	SHOW(cudaMalloc(&b, 40 << 20));
}

static void forked() {
	for (int i = 0; i < 2; i++) {
		int *a;
		if (fork() == 0) SHOW(cudaMalloc(&a, 4)), _exit(0);
		wait(NULL);
		SHOW(gpu_sum(on_gpu(5), 1));
	}
}

// A signal gets through while the only thread waits, here for a host function that waits for the handler.
static void signalled() {
	static std::atomic<int> handled;
	signal(SIGALRM, [](int) { handled = 1; });
	OK(cudaLaunchHostFunc(0, [](void *) {
		ualarm(50000, 0);
		for (int i = 0; i < 30000 && !handled; i++) usleep(1000);
		SHOW(handled.load());
	}, NULL));
	OK(cudaDeviceSynchronize());
}

// A thread that has to wait, far ahead of its stream, does not keep another from making calls.
static void far_ahead() {
	static std::atomic<int> launched, released;
	int *a = on_gpu(1);
	load_kernels();
	cudaStream_t s = stream();
	OK(cudaLaunchHostFunc(s, [](void *) { while (!released) usleep(1000); }, NULL));
	std::thread launcher([=] { for (; launched < 33000; launched++) times(-1, a, a, s, 1); });
	for (int before = 0; launched < 20000 || launched != before; usleep(100000)) before = launched;
	SHOW(launched < 33000);
	SHOW(cudaStreamQuery(s));
	released = 1;
	launcher.join();
	OK(cudaStreamSynchronize(s));
	SHOW(gpu_sum(a, 1));
}

static void two_gpus() {
	int *a = on_gpu(1), can;
	cudaStream_t first = stream();
	cudaEvent_t e = event();
	delay(first);
	times(2, a, a, first);
	OK(cudaEventRecord(e, first));

	OK(cudaSetDevice(1));
	int *b = on_gpu(0);
	cudaStream_t second = stream();
	cudaPointerAttributes p;
	OK(cudaPointerGetAttributes(&p, b));
	SHOW(p.device);
	OK(cudaDeviceCanAccessPeer(&can, 1, 0));
	SHOW(can);
	SHOW(cudaEventRecord(e, second));
	OK(cudaStreamWaitEvent(second, e));
	OK(cudaMemcpyPeerAsync(b, 1, a, 0, N * sizeof(int), second));
	times(5, b, b, second);
	OK(cudaStreamSynchronize(second));
	SHOW(gpu_sum(b) / gpu_sum(a));
}
