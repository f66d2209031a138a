/* Calls the stand-ins as a program does, for a server that has fake.c. */
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define IS(want, got)                                                                            \
	do {                                                                                     \
		double got_ = (got);                                                             \
		if (got_ != (want)) printf("line %d: %s is %g\n", __LINE__, #got, got_), exit(1); \
	} while (0)
#define OK(call) IS(0, call)

static float *on_gpu(float a, float b, float c, float d) {
	void *p;
	OK(cudaMalloc(&p, 16));
	OK(cudaMemcpy(p, (float[]){a, b, c, d}, 16, cudaMemcpyDefault));
	OK(cudaDeviceSynchronize());
	return p;
}

static float at(const float *p) {
	float value;
	OK(cudaDeviceSynchronize());
	OK(cudaMemcpy(&value, p, sizeof value, cudaMemcpyDefault));
	return value;
}

static const float one = 1, two = 2, zero = 0;

static void blas(void) {
	cublasHandle_t h;
	cublasMath_t mode;
	float *a = on_gpu(1, 2, 3, 4), *c = on_gpu(0, 0, 0, 0), *workspace = on_gpu(0, 0, 0, 0);
	OK(cublasCreate(&h));
	OK(cublasSetWorkspace(h, workspace, 16));
	for (int i = 0; i < 1000; i++) OK(cublasSetMathMode(h, CUBLAS_TF32_TENSOR_OP_MATH));
	OK(cublasGetMathMode(h, &mode));
	IS(CUBLAS_TF32_TENSOR_OP_MATH, mode);
	OK(cublasSgemm(h, CUBLAS_OP_N, CUBLAS_OP_T, 2, 2, 2, &two, a, 2, a, 2, &zero, c, 2));
	IS(28, at(c + 1));
	IS(CUBLAS_TF32_TENSOR_OP_MATH, at(workspace));
	OK(cublasSetPointerMode(h, CUBLAS_POINTER_MODE_DEVICE));
	OK(cublasSgemm(h, CUBLAS_OP_N, CUBLAS_OP_T, 2, 2, 2, a + 2, a, 2, a, 2, a, c, 2));
	IS(70, at(c + 1));

	OK(cublasSetStream(h, NULL)); /* which takes the workspace away */
	OK(cudaFree(workspace));
	OK(cublasSetPointerMode(h, CUBLAS_POINTER_MODE_HOST));
	OK(cublasSgemm(h, CUBLAS_OP_N, CUBLAS_OP_T, 2, 2, 2, &one, a, 2, a, 2, &zero, c, 2));
	for (int i = 0; i < 2; i++) IS(CUBLAS_STATUS_INVALID_VALUE, cublasSgemm(h, CUBLAS_OP_N, CUBLAS_OP_T, -1, 2, 2, &one, a, 2, a, 2, &zero, c, 2));
	IS(14, at(c + 1));

	IS(CUBLAS_STATUS_NOT_SUPPORTED, cublasSgemm(h, CUBLAS_OP_N, CUBLAS_OP_T, 2, 2, 2, &one, &one, 2, a, 2, &zero, c, 2));
	IS(CUBLAS_STATUS_INVALID_VALUE, cublasSgemm(h, CUBLAS_OP_N, CUBLAS_OP_T, 2, 2, 2, (float *)64, a, 2, a, 2, &zero, c, 2));
	IS(CUBLAS_STATUS_NOT_SUPPORTED, cublasSdot(h, 2, a, 1, a, 1, c));  /* the server's library lacks it */
	IS(CUBLAS_STATUS_NOT_SUPPORTED, cublasSaxpy(h, 2, a, a, 1, c, 1)); /* the table lacks it */
	OK(cublasDestroy(h));
	IS(CUBLAS_STATUS_INVALID_VALUE, cublasGetMathMode(h, &mode));
}

static void await(void *flag) {
	while (!atomic_load((atomic_int *)flag)) {}
}

/* A call's status comes at once behind copies. Behind a host function it comes late, but is never taken for a success. */
static void first_calls(void) {
	enum { BYTES = 4 << 20 };
	cublasHandle_t h;
	cudaStream_t other;
	cudaEvent_t event;
	void *host, *big;
	atomic_int go = 0;
	float *a = on_gpu(1, 2, 3, 4), *c = on_gpu(0, 0, 0, 0);
#define PRODUCT(m) cublasSgemm(h, CUBLAS_OP_N, CUBLAS_OP_N, m, 1, 1, &one, a, 2, a, 2, &one, c, 2)
	OK(cublasCreate(&h));
	OK(cudaMallocHost(&host, BYTES));
	OK(cudaMalloc(&big, BYTES));
	OK(cudaMemcpyAsync(host, big, BYTES, cudaMemcpyDefault, NULL));
	IS(CUBLAS_STATUS_INVALID_VALUE, PRODUCT(-2));
	OK(cudaMemcpyAsync(big, host, BYTES, cudaMemcpyDefault, NULL));
	IS(CUBLAS_STATUS_INVALID_VALUE, PRODUCT(-3));
	OK(cudaDeviceSynchronize());

	OK(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
	OK(cudaEventCreate(&event));
	OK(cudaLaunchHostFunc(other, await, &go));
	OK(cudaEventRecord(event, other));
	OK(cudaStreamWaitEvent(NULL, event, 0));
	OK(PRODUCT(-4));
	OK(PRODUCT(1));
	go = 1;
	IS(cudaErrorLaunchFailure, cudaDeviceSynchronize());
	IS(CUBLAS_STATUS_INVALID_VALUE, PRODUCT(-4));
	IS(1, at(c));
	OK(cudaFreeHost(host));
}

/* A graph holds a product as it was described at the time, and an answer is asked for once. */
static void blas_lt(void) {
	cublasLtHandle_t h;
	cublasLtMatmulDesc_t op;
	cublasLtMatrixLayout_t l;
	cublasLtMatmulPreference_t p;
	cublasLtMatmulHeuristicResult_t results[2] = {[1].workspaceSize = 99};
	int count;
	float *a = on_gpu(1, 2, 3, 4), *c = on_gpu(0, 0, 0, 0), *biases[] = {on_gpu(9, 9, 9, 9), on_gpu(10, 20, 0, 0)};
	OK(cublasLtCreate(&h));
	OK(cublasLtMatmulDescCreate(&op, CUBLAS_COMPUTE_32F, CUDA_R_32F));
	OK(cublasLtMatrixLayoutCreate(&l, CUDA_R_32F, 2, 2, 2));
	OK(cublasLtMatmulPreferenceCreate(&p));
	for (int i = 0; i < 2; i++) {
		OK(cublasLtMatmulDescSetAttribute(op, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &biases[i], sizeof *biases));
		OK(cublasLtMatmulAlgoGetHeuristic(h, op, l, l, l, l, p, 2, results, &count));
		IS(1, count);
		IS(1, results[0].workspaceSize);
		IS(99, results[1].workspaceSize);
	}
	float *unaligned = biases[0] + 1;
	cudaStream_t s;
	cudaGraph_t graph;
	cudaGraphExec_t ready;
	size_t nodes;
	OK(cudaStreamCreate(&s));
	OK(cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal));
	OK(cublasLtMatmul(h, op, &one, a, l, a, l, &one, c, l, c, l, &results[0].algo, NULL, 0, s));
	OK(cudaStreamEndCapture(s, &graph));
	OK(cublasLtMatmulDescSetAttribute(op, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &unaligned, sizeof unaligned));
	OK(cublasLtMatmulAlgoGetHeuristic(h, op, l, l, l, l, p, 2, results, &count));
	IS(2, results[0].workspaceSize);
	OK(cublasLtMatmulDescSetAttribute(op, CUBLASLT_MATMUL_DESC_EMULATION_DESCRIPTOR, &op, sizeof op));
	IS(CUBLAS_STATUS_NOT_SUPPORTED, cublasLtMatmulAlgoGetHeuristic(h, op, l, l, l, l, p, 2, results, &count));
	OK(cublasLtMatmulDescDestroy(op));
	OK(cudaGraphGetNodes(graph, NULL, &nodes));
	IS(1, nodes);
	OK(cudaGraphInstantiate(&ready, graph, 0));
	IS(0, at(c + 1));
	for (int i = 0; i < 3; i++) OK(cudaGraphLaunch(ready, s));
	IS(90, at(c + 1));
}

static cudnnBackendDescriptor_t with_factor(int64_t factor) {
	cudnnBackendDescriptor_t d;
	OK(cudnnBackendCreateDescriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &d));
	OK(cudnnBackendSetAttribute(d, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, 2, (int64_t[]){0, factor}));
	return d;
}

static void CUDART_CB wait_for(void *flag) {
	while (!*(_Atomic int *)flag) continue;
}

static void dnn(void) {
	cudnnHandle_t h;
	OK(cudnnCreate(&h));
	IS(CUDNN_VERSION, cudnnGetVersion());
	cudnnBackendDescriptor_t plan = with_factor(3), source = with_factor(5), bad = with_factor(-1), pack;
	char reason[256];
	IS(CUDNN_STATUS_NOT_SUPPORTED_SHAPE, cudnnBackendFinalize(bad));
	cudnnGetLastErrorString(reason, sizeof reason);
	IS(1, strstr(reason, "the fake says no") != NULL);
	OK(cudnnBackendSetAttribute(bad, CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, 1, "\1"));
	IS(CUDNN_STATUS_BAD_PARAM_ATTRIBUTE_TYPE, cudnnBackendFinalize(bad));
	OK(cudnnBackendDestroyDescriptor(bad));

	int64_t values[2] = {0, 99};
	OK(cudnnBackendSetAttribute(plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &source));
	OK(cudnnBackendFinalize(plan));
	OK(cudnnBackendGetAttribute(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 50, NULL, values));
	IS(3, values[0]);
	IS(99, values[1]);

	/* The descriptors are destroyed while their work waits behind a host function. */
	float *x = on_gpu(7, 0, 0, 0);
	_Atomic int go = 0;
	OK(cudaLaunchHostFunc(NULL, wait_for, &go));
	OK(cudnnBackendCreateDescriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &pack));
	OK(cudnnBackendSetAttribute(pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, 2, (const void *[]){x, &two}));
	OK(cudnnBackendFinalize(pack));
	for (int i = 0; i < 2; i++) OK(cudnnBackendExecute(h, plan, pack));
	OK(cudnnBackendDestroyDescriptor(source));
	OK(cudnnBackendDestroyDescriptor(plan));
	OK(cudnnBackendDestroyDescriptor(pack));
	IS(CUDNN_STATUS_BAD_PARAM, cudnnBackendExecute(h, plan, pack));
	go = 1;
	IS(7 * 30 * 30, at(x));

	cudnnTensorDescriptor_t t;
	OK(cudnnCreateTensorDescriptor(&t));
	OK(cudnnSetTensorNdDescriptor(t, CUDNN_DATA_FLOAT, 3, (int[]){1, 1, 6}, (int[]){1, 1, 7}));
	OK(cudnnBatchNormalizationBackwardEx(h, 1, 0, &one, &one, &one, &two, t, x, NULL, NULL, t, x, NULL, NULL, t, x, t, x, x, x, x, 0.25, x, x,
					     NULL, x, 0, x + 2, 100));
	for (int i = 0; i < 4; i++) IS(((float[]){2, 42, 0.25, 108})[i], at(x + i));
	int living;
	OK(cudnnGetProperty(PATCH_LEVEL + 1, &living));
	IS(0, living);
}

static int64_t factor_of(cudnnBackendDescriptor_t d) {
	int64_t factor;
	return cudnnBackendGetAttribute(d, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, NULL, &factor) ? -1 : factor;
}

static void meet_test(const char *line) { printf("waiting: %s\n", line), fflush(stdout), getchar(); }

/* Once the first of a heuristic's candidates has been looked at, the others need nothing from the server. */
static void candidates(void) {
	cudnnBackendDescriptor_t heuristic = with_factor(1), all[6];
	int64_t count;
	for (int i = 0; i < 6; i++) all[i] = with_factor(99);
	OK(cudnnBackendGetAttribute(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 6, &count, all));
	IS(5, count);
	cudnnBackendDescriptor_t engine;
	for (int i = 0; i < 10; i++) {
		if (i == 1) meet_test("ready");
		if (i > 0) OK(cudnnBackendDestroyDescriptor(engine));
		engine = with_factor(0);
		OK(cudnnBackendGetAttribute(all[i % 5], CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, &engine));
		IS(100 + 10 * (i % 5), factor_of(engine));
	}
	meet_test("asked");
	OK(cudnnBackendSetAttribute(all[2], CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, 1, (int64_t[]){7}));
	OK(cudnnBackendDestroyDescriptor(all[1]));
	for (int i = 0; i < 6; i++) {
		if (i != 1) IS(((int[]){10, 0, 7, -1, 14, 99})[i], factor_of(all[i]));
		if (i != 1) OK(cudnnBackendDestroyDescriptor(all[i]));
	}
	OK(cudnnBackendDestroyDescriptor(engine));
	OK(cudnnBackendDestroyDescriptor(heuristic));
}

/* A dropout's states are seeded once, and a descriptor that a call has written can be read. */
static void recurrent(void) {
	cudnnHandle_t h;
	cudnnDropoutDescriptor_t dropout;
	cudnnRNNDescriptor_t rnn;
	cudnnTensorDescriptor_t matrix, bias;
	cudnnDataType_t type;
	float *states = on_gpu(0, 0, 0, 0);
	void *matrix_at, *bias_at;
	int n, sizes[3], strides[3];
	OK(cudnnCreate(&h) || cudnnCreateDropoutDescriptor(&dropout) || cudnnCreateRNNDescriptor(&rnn));
	OK(cudnnCreateTensorDescriptor(&matrix) || cudnnCreateTensorDescriptor(&bias));
	for (int i = 1; i <= 2; i++) {
		OK(cudnnSetDropoutDescriptor(dropout, h, 0.25f * i, i == 2 ? states : NULL, 16, 1));
		OK(cudnnSetRNNDescriptor_v8(rnn, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, dropout, 0));
		OK(cudnnGetRNNWeightParams(h, rnn, 0, 16, states, i, matrix, &matrix_at, bias, &bias_at));
		IS(1, matrix_at == states + i && !bias_at);
		OK(cudnnGetTensorNdDescriptor(matrix, 3, &type, &n, sizes, strides));
		IS(25 * i, n * sizes[0]);
		OK(cudnnGetTensorNdDescriptor(bias, 3, &type, &n, sizes, strides));
		IS(0, n);
	}
	OK(cudnnGetRNNWeightParams(h, rnn, 0, 16, states, 0, matrix, &matrix_at, NULL, NULL));
	IS(1, at(states));
}

static void modules(void) {
	CUmodule m;
	CUfunction f;
	struct { int *dst, *src, factor, count; } p = {.factor = 3, .count = 1};
	size_t bytes = sizeof p;
	int value = 5;
	OK(cuInit(0));
	OK(cudaMalloc((void **)&p.dst, 4));
	OK(cudaMemcpy(p.src = p.dst, &value, 4, cudaMemcpyDefault));
	OK(cuModuleLoadData(&m, ".version 8.0"));
	IS(CUDA_ERROR_NOT_FOUND, cuModuleGetFunction(&f, m, "absent"));
	OK(cuModuleGetFunction(&f, m, "scale"));
	void *list[] = {&p.dst, &p.src, &p.factor, &p.count};
	void *packed[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &p, CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
	CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {2, 1, 1}};
	CUlaunchConfig config = {4, 1, 1, 1, 1, 1, .attrs = &cluster, .numAttrs = 1};
	OK(cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, NULL, list, NULL));
	OK(cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, packed));
	OK(cuLaunchKernelEx(&config, f, list, NULL));
	config.gridDimX = 3, bytes--;
	IS(CUDA_ERROR_INVALID_CLUSTER_SIZE, cuLaunchKernelEx(&config, f, list, NULL));
	IS(CUDA_ERROR_INVALID_VALUE, cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, packed));
	OK(cuModuleUnload(m));
	IS(CUDA_ERROR_INVALID_HANDLE, cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, NULL, list, NULL));
	IS(CUDA_ERROR_FILE_NOT_FOUND, cuModuleLoad(&m, "absent.cubin"));
	OK(cudaMemcpy(&value, p.dst, 4, cudaMemcpyDefault));
	IS(135, value);
}

int main(void) { blas(), first_calls(), blas_lt(), candidates(), recurrent(), dnn(), modules(); }
