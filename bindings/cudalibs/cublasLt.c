/* cuBLASLt. */
#include "internal.h"

static const statuses own = {.invalid = 7, .unsupported = 15, .failed = 13};

#include "cublasLt.def"

#define WHAT "choosing cuBLASLt's algorithms by hand"
REFUSED(cublasLtMatmulAlgoCheck) REFUSED(cublasLtMatmulAlgoConfigGetAttribute) REFUSED(cublasLtMatmulAlgoConfigSetAttribute)
REFUSED(cublasLtMatmulAlgoInit)
