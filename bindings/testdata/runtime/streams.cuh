static void streams() {
	load_kernels();
	int *flag = pinned(cudaHostAllocMapped), *a = on_gpu(1), least, greatest, priority;
	unsigned flags;
	cudaStream_t s = stream(), other = stream(), urgent;
	SHOW(cudaStreamQuery(s));
	await_flag<<<1, 1, 0, s>>>(flag);
	SHOW(cudaStreamQuery(s));
	SHOW(cudaGetLastError());
	times(2, a, a, other);
	SHOW(cudaStreamSynchronize(other));
	SHOW(gpu_sum(a)); // the default stream does not wait for s
	SHOW(cudaStreamQuery(s));
	*flag = 1;
	while (cudaStreamQuery(s) == cudaErrorNotReady) {}
	SHOW(cudaStreamQuery(s));

	OK(cudaStreamGetFlags(s, &flags));
	SHOW(flags);
	OK(cudaDeviceGetStreamPriorityRange(&least, &greatest));
	OK(cudaStreamCreateWithPriority(&urgent, 0, -100));
	OK(cudaStreamGetPriority(urgent, &priority));
	SHOW(least == 0 && greatest < 0 && priority == greatest);
	SHOW(cudaStreamCreateWithFlags(&urgent, 2));
	SHOW(cudaStreamDestroy(0));
	SHOW(cudaStreamWaitEvent(s, event(), 2));
	SHOW(cudaStreamAddCallback(s, NULL, NULL, 0));
	SHOW(cudaStreamAddCallback(s, [](cudaStream_t, cudaError_t, void *) {}, NULL, 1));

	// The work of a destroyed stream goes on.
	int *host = pinned(cudaHostAllocMapped);
	delay(s);
	times(3, host, a, s);
	SHOW(cudaStreamDestroy(s));
	OK(cudaStreamSynchronize(other));
	SHOW(cudaDeviceSynchronize());
	SHOW(sum(host));
}

static void default_streams() {
	load_kernels();
	int *a = on_gpu(1), *b = on_gpu(2), *host = pinned(0);
	for (cudaStream_t s : {stream(cudaStreamDefault), cudaStreamPerThread}) {
		delay(s);
		times(2, b, a, s);
		delay(cudaStreamLegacy);
		times(3, a, b, cudaStreamLegacy);
		OK(cudaMemcpyAsync(host, a, N * sizeof(int), cudaMemcpyDeviceToHost, s));
		OK(cudaStreamSynchronize(s));
		SHOW(sum(host));
	}

	cudaStream_t s = stream(cudaStreamDefault);
	delay(s);
	times(-1, a, a, s);
	OK(cudaStreamDestroy(s));
	OK(cudaMemcpyAsync(host, a, N * sizeof(int), cudaMemcpyDeviceToHost, cudaStreamLegacy));
	OK(cudaStreamSynchronize(cudaStreamLegacy));
	SHOW(sum(host));

	// Each thread has its own.
	int *flag = pinned(cudaHostAllocMapped);
	await_flag<<<1, 1, 0, cudaStreamPerThread>>>(flag);
	std::thread([&] {
		times(2, b, b, cudaStreamPerThread);
		SHOW(cudaStreamSynchronize(cudaStreamPerThread));
	}).join();
	SHOW(cudaStreamQuery(cudaStreamPerThread));
	SHOW(cudaStreamQuery(cudaStreamLegacy));
	*flag = 1;
	SHOW(cudaStreamSynchronize(cudaStreamLegacy));
	SHOW(gpu_sum(b));
}

static void events() {
	load_kernels();
	int *flag = pinned(cudaHostAllocMapped), *a = on_gpu(1);
	float ms;
	cudaStream_t s = stream(), t = stream();
	cudaEvent_t start = event(), end = event(), untimed = event(cudaEventDisableTiming);
	SHOW(cudaEventQuery(start));
	SHOW(cudaEventSynchronize(start));
	SHOW(cudaStreamWaitEvent(s, start));
	SHOW(cudaEventElapsedTime(&ms, start, end));
	SHOW(cudaEventCreateWithFlags(&end, 64));
	SHOW(cudaEventRecord(NULL, s));
	cudaGetLastError();

	end = event();
	OK(cudaEventRecord(start, s));
	await_flag<<<1, 1, 0, s>>>(flag);
	delay(s);
	times(2, a, a, s);
	OK(cudaEventRecord(end, s));
	OK(cudaEventRecord(untimed, s));
	OK(cudaStreamWaitEvent(t, untimed));
	OK(cudaMemsetAsync(a, 0, 400, t));
	SHOW(cudaEventQuery(end));
	SHOW(cudaEventElapsedTime(&ms, start, end));
	SHOW(cudaStreamQuery(t));
	SHOW(cudaGetLastError());
	*flag = 1;
	SHOW(cudaEventSynchronize(end));
	SHOW(cudaEventElapsedTime(&ms, start, end));
	SHOW(ms >= LONG / 1000 - 1);
	OK(cudaStreamSynchronize(t));
	SHOW(cudaEventElapsedTime(&ms, start, untimed));
	SHOW(cudaEventDestroy(untimed));
	SHOW(gpu_sum(a));
}

static void host_functions() {
	int *a = on_gpu(1);
	cudaStream_t s = stream();
	for (unsigned flags : {cudaHostAllocDefault, cudaHostAllocMapped}) {
		int *host = pinned(flags);
		delay(s);
		OK(cudaMemcpyAsync(host, a, N * sizeof(int), cudaMemcpyDeviceToHost, s));
		OK(cudaLaunchHostFunc(s, add_one, host));
		OK(cudaStreamAddCallback(s, [](cudaStream_t, cudaError_t error, void *host) { if (!error) add_one(host); }, host, 0));
		OK(cudaMemcpyAsync(a, host, N * sizeof(int), cudaMemcpyHostToDevice, s));
		OK(cudaStreamSynchronize(s));
		SHOW(gpu_sum(a));
	}
}

// Each thread works through its own stream, and on its own ints of one mapped page.
static void threads() {
	enum { THREADS = 4, EACH = 100 };
	int *mapped = pinned(cudaHostAllocMapped);
	long long sums[THREADS] = {};
	std::thread all[THREADS];
	for (int t = 0; t < THREADS; t++) all[t] = std::thread([&, t] {
		int *own = mapped + t * EACH, host[EACH];
		for (int round = 1; round <= 40; round++) {
			int *a = on_gpu(round + t, EACH);
			cudaStream_t s = stream(round % 2 ? cudaStreamDefault : cudaStreamNonBlocking);
			cudaEvent_t e = event();
			for (int i = 0; i < EACH; i++) own[i] = round - i;
			times(t + 2, own, own, s, EACH / 2);
			times(3, own + EACH / 2, a, s, EACH / 2);
			OK(cudaMemcpyAsync(a, own, sizeof host, cudaMemcpyDefault, s));
			OK(cudaEventRecord(e, s));
			OK(round % 3 ? cudaEventSynchronize(e) : cudaStreamSynchronize(s));
			OK(cudaMemcpy(host, a, sizeof host, cudaMemcpyDefault));
			sums[t] += sum(own, EACH) + sum(host, EACH);
			OK(cudaEventDestroy(e));
			OK(cudaStreamDestroy(s));
			OK(cudaFree(a));
		}
	});
	for (int t = 0; t < THREADS; t++) all[t].join(), SHOW(sums[t]);
}
