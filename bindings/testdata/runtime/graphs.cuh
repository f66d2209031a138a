static cudaGraphExec_t instantiate(cudaStream_t s) {
	cudaGraph_t graph;
	cudaGraphExec_t ready;
	OK(cudaStreamEndCapture(s, &graph));
	OK(cudaGraphInstantiate(&ready, graph, 0));
	OK(cudaGraphDestroy(graph));
	return ready;
}

static int capture_status(cudaStream_t s) {
	cudaStreamCaptureStatus status;
	OK(cudaStreamIsCapturing(s, &status));
	return status;
}

static void graphs() {
	int *a = on_gpu(1), *b = on_gpu(0), *in = pinned(0), *out = pinned(0);
	cudaStream_t s = stream(), branch = stream(), other = stream();
	cudaEvent_t fork = event(), join = event();
	OK(cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal));
	OK(cudaMemcpyAsync(a, in, 40, cudaMemcpyHostToDevice, s));
	OK(cudaEventRecord(fork, s));
	OK(cudaStreamWaitEvent(branch, fork));
	SHOW(capture_status(branch));
	SHOW(capture_status(other));
	times(2, a, a, s, 500);
	times(3, a + 500, a + 500, branch, 500);
	OK(cudaMemsetAsync(a + 600, 0, 40, branch));
	OK(cudaEventRecord(join, branch));
	OK(cudaStreamWaitEvent(s, join));
	OK(cudaMemcpyAsync(b, a, N * sizeof(int), cudaMemcpyDeviceToDevice, s));
	OK(cudaMemcpyAsync(out, b, N * sizeof(int), cudaMemcpyDeviceToHost, s));
	OK(cudaLaunchHostFunc(s, add_one, out));
	cudaGraphExec_t ready = instantiate(s);
	SHOW(capture_status(branch));
	SHOW(gpu_sum(a)); // nothing has run

	for (cudaStream_t on : {s, other, (cudaStream_t)0}) {
		in[3] += 100; // it is read at each launch
		OK(cudaGraphLaunch(ready, on));
		OK(cudaStreamSynchronize(on));
		SHOW(sum(out));
	}
	delay(s);
	OK(cudaGraphLaunch(ready, s));
	SHOW(cudaGraphExecDestroy(ready));
	OK(cudaDeviceSynchronize());
	SHOW(sum(out));

	// A launch follows the graph's earlier ones, on whatever stream.
	OK(cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal));
	times(2, b, b, s);
	ready = instantiate(s);
	delay(s);
	OK(cudaMemsetAsync(b, 1, 4, s));
	OK(cudaGraphLaunch(ready, s));
	OK(cudaGraphLaunch(ready, other));
	OK(cudaDeviceSynchronize());
	SHOW(gpu_sum(b, 1));
}

static void capture_errors() {
	load_kernels();
	int *a = on_gpu(1), *b;
	cudaStream_t s = stream(), t = stream(), blocking = stream(cudaStreamDefault);
	cudaEvent_t e = event(), outside = event();
	cudaGraph_t graph;
	OK(cudaEventRecord(outside, t));
	auto begin = [&](const char *what, cudaStream_t on, cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal) {
		printf("-- %s\n", what);
		cudaGetLastError();
		OK(cudaStreamBeginCapture(on, mode));
		times(2, a, a, on);
		OK(cudaEventRecord(e, on));
	};
	SHOW(cudaStreamBeginCapture(cudaStreamLegacy, cudaStreamCaptureModeGlobal));
	SHOW(cudaStreamEndCapture(s, &graph));

	begin("twice", s);
	SHOW(cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal));
	SHOW(cudaStreamEndCapture(s, &graph));

	begin("waiting", s);
	SHOW(cudaStreamSynchronize(s));
	SHOW(capture_status(s));
	SHOW(cudaMemsetAsync(a, 0, 4, s));
	SHOW(cudaStreamEndCapture(s, &graph));
	SHOW(graph == NULL);

	begin("waiting for the device", s, cudaStreamCaptureModeRelaxed);
	SHOW(cudaDeviceSynchronize());
	SHOW(cudaStreamEndCapture(s, &graph));

	begin("asking an event", s);
	SHOW(cudaEventQuery(e));
	SHOW(cudaStreamEndCapture(s, &graph));
	SHOW(cudaEventQuery(e));

	begin("an event from outside", s);
	SHOW(cudaStreamWaitEvent(s, outside));
	SHOW(cudaStreamEndCapture(s, &graph));

	begin("a callback", s);
	SHOW(cudaStreamAddCallback(s, [](cudaStream_t, cudaError_t, void *) {}, NULL, 0));
	SHOW(cudaStreamEndCapture(s, &graph));

	begin("not joined", s);
	OK(cudaStreamWaitEvent(t, e));
	times(2, a, a, t);
	SHOW(cudaStreamEndCapture(s, &graph));
	SHOW(capture_status(t));

	begin("ending elsewhere", s);
	OK(cudaStreamWaitEvent(t, e));
	SHOW(cudaStreamEndCapture(t, &graph));
	SHOW(cudaStreamEndCapture(s, &graph));

	begin("the default stream", blocking);
	SHOW(cudaMemsetAsync(a, 0, 4, cudaStreamLegacy));
	SHOW(cudaStreamEndCapture(blocking, &graph));

	for (auto mode : {cudaStreamCaptureModeGlobal, cudaStreamCaptureModeThreadLocal, cudaStreamCaptureModeRelaxed}) {
		begin("allocating", s, mode);
		std::thread([&] { show("on another thread", cudaMalloc(&b, 4)); }).join();
		SHOW(cudaMalloc(&b, 4));
		SHOW(cudaStreamEndCapture(s, &graph));
	}

	begin("allocating on a relaxed thread", s);
	cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
	OK(cudaThreadExchangeStreamCaptureMode(&mode));
	SHOW(cudaMalloc(&b, 4));
	OK(cudaThreadExchangeStreamCaptureMode(&mode));
	std::thread([&] { show("ending on another thread", cudaStreamEndCapture(s, &graph)); }).join();
	SHOW(capture_status(s));
	SHOW(gpu_sum(a));
}
