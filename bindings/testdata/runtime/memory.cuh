static void allocation() {
	int *a = on_gpu(1), *none = a, host[4];
	size_t free, all, pitch;
	SHOW(cudaMalloc(&none, 0));
	SHOW(none == NULL);
	SHOW(cudaMalloc((void **)NULL, 4));
	SHOW(cudaMalloc(&none, 1ull << 46));
	SHOW(cudaMalloc(&none, ~0ull));
	SHOW(cudaMemGetInfo(&free, &all));
	SHOW(0 < free && free < all);
	SHOW(cudaMallocPitch(&none, &pitch, 100, 3));
	SHOW(pitch);

	cudaPointerAttributes p;
	OK(cudaPointerGetAttributes(&p, a + 5));
	SHOW(p.type == cudaMemoryTypeDevice && p.device == 0 && p.devicePointer == a + 5 && !p.hostPointer);
	OK(cudaPointerGetAttributes(&p, host));
	SHOW(p.type == cudaMemoryTypeUnregistered && p.device == cudaInvalidDeviceId && p.hostPointer == host);

	SHOW(cudaFree(a + 1));
	SHOW(cudaFree(host));
	SHOW(cudaFree(NULL));
	SHOW(cudaFree(a));
	SHOW(cudaFree(a));

	cudaStream_t s = stream();
	SHOW(cudaMallocAsync(&a, sizeof host, s));
	OK(cudaMemsetAsync(a, 1, sizeof host, s));
	OK(cudaMemcpyAsync(host, a, sizeof host, cudaMemcpyDefault, s));
	SHOW(cudaFreeAsync(a, s));
	OK(cudaStreamSynchronize(s));
	SHOW(host[3]);
}

static void copies() {
	const int large = 3 << 20;
	int *a = on_gpu(1), *b = on_gpu(-5), *big = on_gpu(0, large), host[N] = {}, other[N];
	SHOW(gpu_sum(big, large));
	SHOW(cudaMemcpy(b + 10, a, 40, cudaMemcpyDeviceToDevice));
	SHOW(cudaMemset((char *)b + 101, 0x1ff, 7));
	SHOW(cudaMemcpy(host, b, sizeof host, cudaMemcpyDefault));
	SHOW(cudaMemcpy(other, host, sizeof host, cudaMemcpyHostToHost));
	SHOW(sum(other));
	SHOW(cudaMemcpyPeer(a, 0, b + 1, 0, 80));
	SHOW(gpu_sum(a));

	SHOW(cudaMemcpy2D(a, 40, other, 28, 12, 9, cudaMemcpyHostToDevice));
	SHOW(cudaMemset2D(a + 1, 80, 3, 4, 5));
	SHOW(cudaMemcpy2D(b, 16, a, 20, 8, 30, cudaMemcpyDeviceToDevice));
	SHOW(cudaMemcpy2D(host, 24, b, 12, 12, 50, cudaMemcpyDeviceToHost));
	SHOW(sum(host));

	// Ordinary host memory is read before the call returns, and written before it does.
	cudaStream_t s = stream();
	delay(s);
	OK(cudaMemcpyAsync(a, host, sizeof host, cudaMemcpyHostToDevice, s));
	memset(host, 0, sizeof host);
	OK(cudaMemcpyAsync(other, a, sizeof host, cudaMemcpyDeviceToHost, s));
	SHOW(sum(other));

	SHOW(cudaMemcpy(NULL, NULL, 0, cudaMemcpyHostToDevice));
	SHOW(cudaMemcpy(a, NULL, 4, cudaMemcpyHostToDevice));
	SHOW(cudaMemcpy(host, other, 4, cudaMemcpyHostToDevice));
	SHOW(cudaMemcpy(host, a + 1, sizeof host, cudaMemcpyDeviceToHost));
	SHOW(cudaMemcpy(a, host, 4, (cudaMemcpyKind)9));
	SHOW(cudaMemcpy2D(a, 4, host, 8, 8, 2, cudaMemcpyHostToDevice));
	SHOW(cudaMemset2D(a, 4, 0, 8, 2));
	SHOW(cudaMemcpyPeer(a, 99, b, 0, 4));
	SHOW(cudaMemset(NULL, 0, 0));
	SHOW(cudaMemset(host, 0, 4));
	SHOW(cudaMemset(a, 0, sizeof host + 1));
	SHOW(cudaDeviceSynchronize());
}

static void pinned_memory() {
	int *a = on_gpu(1), *b = on_gpu(0), *host = pinned(0), *other = pinned(cudaHostAllocPortable);
	cudaStream_t s = stream(), t = stream();
	cudaEvent_t e = event();

	// Through the host and back, with no wait but the streams' own.
	delay(s);
	times(3, a, a, s);
	OK(cudaMemcpyAsync(host, a, N * sizeof(int), cudaMemcpyDeviceToHost, s));
	OK(cudaEventRecord(e, s));
	OK(cudaStreamWaitEvent(t, e));
	OK(cudaMemcpyAsync(b, host, N * sizeof(int), cudaMemcpyHostToDevice, t));
	OK(cudaMemcpyAsync(other, b, N * sizeof(int), cudaMemcpyDeviceToHost, t));
	OK(cudaStreamSynchronize(t));
	SHOW(sum(other));

	// A wait for one stream covers the copies of another that it follows.
	delay(s);
	OK(cudaMemsetAsync(a, 1, 400, s));
	OK(cudaMemcpyAsync(host, a, N * sizeof(int), cudaMemcpyDeviceToHost, s));
	OK(cudaEventRecord(e, s));
	OK(cudaStreamWaitEvent(t, e));
	OK(cudaStreamSynchronize(t));
	SHOW(sum(host));

	times(2, other + 1, host + 3, s, 500); // a kernel can use any pinned memory
	OK(cudaStreamSynchronize(s));
	SHOW(sum(other));
	SHOW(cudaMemset(host, 2, 16));
	SHOW(sum(host));

	unsigned flags;
	cudaPointerAttributes p;
	SHOW(cudaHostGetFlags(&flags, other + 1));
	SHOW(flags);
	OK(cudaPointerGetAttributes(&p, host + 1));
	SHOW(p.type == cudaMemoryTypeHost && p.devicePointer == host + 1 && p.hostPointer == host + 1);
	SHOW(cudaHostGetFlags(&flags, &flags));
	SHOW(cudaHostAlloc(&a, 4, 64));
	SHOW(cudaFree(host));
	SHOW(cudaFreeHost(b));
	SHOW(cudaFreeHost(host));
	SHOW(cudaFreeHost(host));

	int *own = (int *)aligned_alloc(4096, 8192), *alias;
	for (int i = 0; i < N; i++) own[i] = i;
	SHOW(cudaHostGetDevicePointer(&alias, own, 0));
	SHOW(cudaHostRegister(own, 8192, cudaHostRegisterMapped));
	SHOW(cudaHostRegister(own + 1024, 4096, 0));
	SHOW(cudaHostGetDevicePointer(&alias, own + 2, 0));
	times(5, alias, alias, s, 100);
	SHOW(cudaStreamSynchronize(s));
	SHOW(sum(own));
	SHOW(cudaHostUnregister(own));
	SHOW(cudaHostUnregister(own));
}

static void mapped_memory() {
	const int large = 100000;
	int *host = pinned(cudaHostAllocMapped, large), *alias, **holder;
	cudaStream_t s = stream();
	cudaEvent_t e = event();
	OK(cudaHostGetDevicePointer(&alias, host, 0));
	SHOW(alias == host);

	for (int i = 0; i < N; i++) host[i] = i;
	times(2, host, host);
	OK(cudaDeviceSynchronize());
	SHOW(sum(host));

	// The kernel finds the address in GPU memory.
	OK(cudaMalloc(&holder, sizeof host));
	OK(cudaMemcpy(holder, &host, sizeof host, cudaMemcpyHostToDevice));
	host[0] = 11;
	scale_through<<<1, 1, 0, s>>>(1, Move{3, holder, 10});
	OK(cudaEventRecord(e, s));
	while (cudaEventQuery(e) == cudaErrorNotReady) {}
	SHOW(sum(host));

	// Host and GPU write to neighbouring bytes at the same time: a few, and then many.
	for (int count : {1, large - N}) {
		delay(s);
		times(-1, host, host, s, N - 1);
		for (int i = 0; i < count; i++) host[N - 1 + i] += i + 1;
		times(3, host + N - 1, host + N - 1, s, count);
		OK(cudaStreamSynchronize(s));
		SHOW(sum(host, large));
	}

	int *a = on_gpu(9);
	times(2, host, host, s);
	OK(cudaMemcpyAsync(a, host, 400, cudaMemcpyHostToDevice, s));
	OK(cudaMemcpyAsync(host + N, a, 4000, cudaMemcpyDeviceToHost, s));
	OK(cudaStreamSynchronize(s));
	SHOW(sum(host, 2 * N));
	SHOW(cudaFreeHost(host));
}

static void numbers_like_addresses() {
	int *own = (int *)calloc(2 * N, sizeof(int)) + 1, *a = on_gpu(1);
	OK(cudaHostRegister(own, N * sizeof(int), 0));
	for (int *host : {pinned(0), pinned(cudaHostAllocMapped), own}) {
		for (int *p : {host, host + 5, host + N}) {
			unsigned long long got;
			keep<<<1, 1>>>((unsigned long long *)a, (unsigned long long)p);
			OK(cudaMemcpy(&got, a, sizeof got, cudaMemcpyDeviceToHost));
			SHOW(got == (unsigned long long)p);
		}
		host[0] = 3, host[N - 1] = 4;
		times(2, host, host);
		OK(cudaDeviceSynchronize());
		SHOW(sum(host));
	}
	OK(cudaHostUnregister(own));
	own[0] = 0;
	OK(cudaHostRegister(own, N * sizeof(int), 0));
	times(2, own, own);
	OK(cudaDeviceSynchronize());
	SHOW(sum(own - 1, N + 2));
}

// The host and a kernel take turns, with no call of CUDA. The flag lies behind the data, and then apart.
static void polling() {
	const int count = 5000, rounds = 20;
	for (bool apart : {false, true}) {
		int *data = pinned(cudaHostAllocMapped, count + 1), wrong = 0;
		auto *turn = (std::atomic<int> *)(apart ? pinned(cudaHostAllocMapped, 1) : data + count);
		converse<<<1, 1>>>((int *)turn, data, count, rounds);
		for (int question = 1; question < 2 * rounds; question += 2) {
			for (int i = 0; i < count; i++) data[i] = i * question;
			*turn = question;
			for (time_t start = time(NULL); *turn != question + 1;)
				if (time(NULL) > start + 30) exit(1);
			for (int i = count - 1; i >= 0; i--) wrong += data[i] != (i + 1) * question;
		}
		SHOW(wrong);
		OK(cudaDeviceSynchronize());
	}
}

// Nothing waits for the kernel but its own stream.
static void copies_behind_a_kernel() {
	const int large = 20 << 20;
	load_kernels();
	int *flag = on_gpu(0), *a = on_gpu(0, large), *b = on_gpu(0), *host = pinned(0, large), *small = pinned(0);
	cudaStream_t s = stream(), other = stream();
	host[large - 1] = small[0] = 1;
	await_flag<<<1, 1, 0, s>>>(flag);
	OK(cudaMemcpyAsync(a, host, large, cudaMemcpyHostToDevice, s));
	OK(cudaMemcpyAsync(a, host, large * sizeof(int), cudaMemcpyHostToDevice, s));
	OK(cudaMemcpyAsync(b, small, N * sizeof(int), cudaMemcpyHostToDevice, other));
	OK(cudaStreamSynchronize(other));
	SHOW(cudaStreamQuery(s));
	OK(cudaMemcpyAsync(flag, small, sizeof(int), cudaMemcpyHostToDevice, other));
	OK(cudaStreamSynchronize(s));
	SHOW(gpu_sum(a + large - N));
}
