/* cuBLAS, cuBLASLt and cuDNN for the fake GPU, whose memory is the host's. It is compiled against NVIDIA's headers, and
 * computes just enough to show that each argument has arrived. */
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cudnn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Atomic int living; /* descriptors */

static void *make(size_t bytes) { return (void)living++, calloc(1, bytes); }
static int drop(void *p) { return (void)living--, free(p), 0; }

struct cublasContext { cudaStream_t stream; void *workspace; cublasMath_t math; };

cublasStatus_t cublasCreate(cublasHandle_t *h) { return *h = calloc(1, sizeof **h), 0; }
cublasStatus_t cublasSetStream(cublasHandle_t h, cudaStream_t s) { return h->stream = s, h->workspace = NULL, 0; }
cublasStatus_t cublasSetWorkspace(cublasHandle_t h, void *p, size_t bytes) { return h->workspace = bytes ? p : NULL, 0; }
cublasStatus_t cublasSetMathMode(cublasHandle_t h, cublasMath_t mode) { return h->math = mode, 0; }
cublasStatus_t cublasSetPointerMode(cublasHandle_t h, cublasPointerMode_t mode) { return 0; }
cublasStatus_t cublasSetSmCountTarget(cublasHandle_t h, int count) { return 0; }

static void gemm(bool ta, bool tb, int m, int n, int k, float alpha, const float *a, int lda, const float *b, int ldb, float beta,
		 const float *c, float *d, int ld, const float *bias) {
	for (int j = 0; j < n; j++)
		for (int i = 0; i < m; i++) {
			float sum = 0;
			for (int l = 0; l < k; l++) sum += a[ta ? i * lda + l : l * lda + i] * b[tb ? l * ldb + j : j * ldb + l];
			d[j * ld + i] = alpha * sum + (beta ? beta * c[j * ld + i] : 0) + (bias ? bias[i] : 0);
		}
}

cublasStatus_t cublasSgemm(cublasHandle_t h, cublasOperation_t ta, cublasOperation_t tb, int m, int n, int k, const float *alpha,
			   const float *a, int lda, const float *b, int ldb, const float *beta, float *c, int ldc) {
	if (m < 0 || !h->stream) return CUBLAS_STATUS_INVALID_VALUE;
	if (h->workspace) *(float *)h->workspace = h->math;
	return gemm(ta, tb, m, n, k, *alpha, a, lda, b, ldb, *beta, c, c, ldc, NULL), 0;
}

cublasStatus_t cublasGemmEx(cublasHandle_t h, cublasOperation_t ta, cublasOperation_t tb, int m, int n, int k, const void *alpha,
			    const void *a, cudaDataType type_a, int lda, const void *b, cudaDataType type_b, int ldb, const void *beta, void *c,
			    cudaDataType type_c, int ldc, cublasComputeType_t compute, cublasGemmAlgo_t algo) {
	return cublasSgemm(h, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}

/* A descriptor of cuBLASLt is its attributes. */
#define ATTRIBUTES(name)                                                                                                       \
	cublasStatus_t cublasLt##name##SetAttribute(cublasLt##name##_t d, cublasLt##name##Attributes_t which, const void *value, size_t bytes) { \
		return memcpy((int64_t *)d + which, value, bytes), 0;                                                          \
	}                                                                                                                      \
	cublasStatus_t cublasLt##name##Destroy(cublasLt##name##_t d) { return drop(d); }
#define GET(d, which) (((int64_t *)(d))[which])
typedef cublasLtMatrixLayoutAttribute_t cublasLtMatrixLayoutAttributes_t;
ATTRIBUTES(MatmulDesc)
ATTRIBUTES(MatrixLayout)
ATTRIBUTES(MatmulPreference)

size_t cublasLtGetVersion(void) { return CUBLAS_VERSION; }
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *d, cublasComputeType_t compute, cudaDataType_t scale) { return *d = make(512), 0; }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *p) { return *p = make(512), 0; }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *l, cudaDataType type, uint64_t rows, uint64_t columns, int64_t ld) {
	*l = make(512);
	GET(*l, CUBLASLT_MATRIX_LAYOUT_ROWS) = rows, GET(*l, CUBLASLT_MATRIX_LAYOUT_COLS) = columns, GET(*l, CUBLASLT_MATRIX_LAYOUT_LD) = ld;
	return 0;
}

/* The workspace's size counts the questions. */
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t h, cublasLtMatmulDesc_t d, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
					      cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t out, cublasLtMatmulPreference_t p, int wanted,
					      cublasLtMatmulHeuristicResult_t results[], int *count) {
	static size_t asked;
	results[0] = (cublasLtMatmulHeuristicResult_t){.algo.data[7] = 77, .workspaceSize = ++asked};
	return *count = 1, 0;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t h, cublasLtMatmulDesc_t op, const void *alpha, const void *a, cublasLtMatrixLayout_t la,
			      const void *b, cublasLtMatrixLayout_t lb, const void *beta, const void *c, cublasLtMatrixLayout_t lc, void *d,
			      cublasLtMatrixLayout_t ld, const cublasLtMatmulAlgo_t *algo, void *workspace, size_t bytes, cudaStream_t s) {
	enum { ROWS = CUBLASLT_MATRIX_LAYOUT_ROWS, COLS = CUBLASLT_MATRIX_LAYOUT_COLS, LD = CUBLASLT_MATRIX_LAYOUT_LD };
	if (algo->data[7] != 77 || !s) return CUBLAS_STATUS_NOT_SUPPORTED;
	bool ta = GET(op, CUBLASLT_MATMUL_DESC_TRANSA), tb = GET(op, CUBLASLT_MATMUL_DESC_TRANSB);
	gemm(ta, tb, GET(ld, ROWS), GET(ld, COLS), GET(la, ta ? ROWS : COLS), *(const float *)alpha, a, GET(la, LD), b, GET(lb, LD),
	     *(const float *)beta, c, d, GET(ld, LD), (const float *)GET(op, CUBLASLT_MATMUL_DESC_BIAS_POINTER));
	return 0;
}

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
cudnnStatus_t cudnnGetProperty(libraryPropertyType type, int *value) { return *value = (int[]){CUDNN_MAJOR, 99, 0, living}[type], 0; }
cudnnStatus_t cudnnCreate(cudnnHandle_t *h) { return *h = malloc(1), 0; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t h, cudaStream_t s) { return 0; }
void cudnnGetLastErrorString(char *text, size_t room) { snprintf(text, room, "the fake says no"); }

struct cudnnTensorStruct { int elements; };
cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t *t) { return *t = make(sizeof **t), 0; }
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t t) { return drop(t); }

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t t, cudnnDataType_t type, int n, const int sizes[], const int strides[]) {
	return t->elements = sizes[n - 1] * strides[n - 1], 0;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t t, int room, cudnnDataType_t *type, int *n, int sizes[], int strides[]) {
	return *type = CUDNN_DATA_FLOAT, *n = t->elements > 0, sizes[0] = t->elements, strides[0] = 1, 0;
}

/* A network's matrix has as many elements as its dropout in percent, and it has no bias. The states count the seedings. */
struct cudnnDropoutStruct { float share; };
struct cudnnRNNStruct { cudnnDropoutDescriptor_t dropout; };
cudnnStatus_t cudnnCreateDropoutDescriptor(cudnnDropoutDescriptor_t *d) { return *d = make(sizeof **d), 0; }
cudnnStatus_t cudnnDestroyDropoutDescriptor(cudnnDropoutDescriptor_t d) { return drop(d); }
cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t *r) { return *r = make(sizeof **r), 0; }
cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t r) { return drop(r); }

cudnnStatus_t cudnnRestoreDropoutDescriptor(cudnnDropoutDescriptor_t d, cudnnHandle_t h, float share, void *states, size_t bytes, unsigned long long seed) {
	return d->share = share, states ? 0 : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnSetDropoutDescriptor(cudnnDropoutDescriptor_t d, cudnnHandle_t h, float share, void *states, size_t bytes, unsigned long long seed) {
	if (states) ++*(float *)states;
	return d->share = share, 0;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t r, cudnnRNNAlgo_t a, cudnnRNNMode_t b, cudnnRNNBiasMode_t c, cudnnDirectionMode_t d,
				       cudnnRNNInputMode_t e, cudnnDataType_t f, cudnnDataType_t g, cudnnMathType_t h, int32_t inputs, int32_t hidden,
				       int32_t projected, int32_t layers, cudnnDropoutDescriptor_t dropout, uint32_t flags) {
	return r->dropout = dropout, 0;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t h, cudnnRNNDescriptor_t r, int32_t layer, size_t bytes, const void *weights, int32_t part,
				      cudnnTensorDescriptor_t matrix, void **matrix_at, cudnnTensorDescriptor_t bias, void **bias_at) {
	if (!bias != !bias_at) return CUDNN_STATUS_BAD_PARAM;
	if (bias_at) *bias_at = NULL;
	return matrix->elements = (int)(100 * r->dropout->share), *matrix_at = (float *)weights + part, 0;
}

/* It has the most arguments, and a double among them. */
cudnnStatus_t cudnnBatchNormalizationBackwardEx(
	cudnnHandle_t h, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t ops, const void *a, const void *b, const void *c, const void *d,
	cudnnTensorDescriptor_t tx, const void *x, cudnnTensorDescriptor_t ty, const void *y, cudnnTensorDescriptor_t tdy, const void *dy,
	cudnnTensorDescriptor_t tdz, void *dz, cudnnTensorDescriptor_t tdx, void *dx, cudnnTensorDescriptor_t ts, const void *scale,
	const void *bias, void *dscale, void *dbias, double epsilon, const void *mean, const void *variance, cudnnActivationDescriptor_t f,
	void *workspace, size_t bytes, void *reserve, size_t reserved) {
	float seen[] = {*(const float *)d, tdx->elements, epsilon, (char *)reserve - (char *)dx + reserved + (ty != NULL)};
	return memcpy(dx, seen, sizeof seen), 0;
}

/* A plan multiplies a number on the GPU by its own factor, by that of its source, and by one on the host. */
typedef struct backend { int64_t factor; struct backend *source; float *pointers[2]; } backend;

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *d) { return *d = make(sizeof(backend)), 0; }
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t d) { return ((backend *)d)->factor = 0, drop(d); }
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t d) { return ((backend *)d)->factor < 0 ? CUDNN_STATUS_NOT_SUPPORTED_SHAPE : 0; }

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t d, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
				       int64_t count, const void *values) {
	backend *b = d;
	if (type == CUDNN_TYPE_INT64) b->factor = ((const int64_t *)values)[count - 1];
	else if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) b->source = *(backend *const *)values;
	else if (type == CUDNN_TYPE_VOID_PTR) memcpy(b->pointers, values, sizeof b->pointers);
	else return CUDNN_STATUS_BAD_PARAM_ATTRIBUTE_TYPE;
	return 0;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t d, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
				       int64_t wanted, int64_t *count, void *values) {
	int64_t factor = ((backend *)d)->factor;
	if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) return *count = 1, *(int64_t *)values = factor, factor == 13 ? CUDNN_STATUS_NOT_SUPPORTED : 0;
	/* It fills at most five descriptors, with its own factor and one more digit. */
	for (*count = 0; *count < wanted && *count < 5; ++*count) ((backend **)values)[*count]->factor = 10 * factor + *count;
	return 0;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t h, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack) {
	backend *p = plan, *v = pack;
	return *v->pointers[0] *= p->factor * p->source->factor * *v->pointers[1], 0;
}
