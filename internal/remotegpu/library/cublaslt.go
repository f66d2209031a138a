package library

import (
	"fmt"
	"slices"
)

var (
	matmulType     = &Type{Name: "cublasLtMatmulDesc_t", Destroy: "cublasLtMatmulDescDestroy"}
	layoutType     = &Type{Name: "cublasLtMatrixLayout_t", Destroy: "cublasLtMatrixLayoutDestroy"}
	preferenceType = &Type{Name: "cublasLtMatmulPreference_t", Destroy: "cublasLtMatmulPreferenceDestroy"}
)

var blasLt = &Library{Name: "cuBLASLt 13", File: "libcublasLt.so.13", Package: "nvidia-cublas", Noted: true, Functions: blasLtFunctions()}

func blasLtFunctions() []*Function {
	const algorithmBytes, resultBytes = 64, 96
	h, matmul, layout, preference := handle(blasHandle), object(matmulType), object(layoutType), object(preferenceType)
	return []*Function{
		fn("cublasLtCreate", Create, created(blasHandle)),
		fn("cublasLtDestroy", Destroy, h),
		fn("cublasLtGetVersion", Value),

		fn("cublasLtMatmulDescCreate", Create, created(matmulType), i32, i32),
		fn("cublasLtMatmulDescSetAttribute", SetAttribute, matmul, i32, Param{Vary: matmulAttribute}, i64),
		fn("cublasLtMatmulDescDestroy", Destroy, matmul),
		fn("cublasLtMatrixLayoutCreate", Create, created(layoutType), i32, i64, i64, i64),
		fn("cublasLtMatrixLayoutSetAttribute", SetAttribute, layout, i32, in(1).times(3), i64),
		fn("cublasLtMatrixLayoutDestroy", Destroy, layout),
		fn("cublasLtMatmulPreferenceCreate", Create, created(preferenceType)),
		fn("cublasLtMatmulPreferenceSetAttribute", SetAttribute, preference, i32, in(1).times(3), i64),
		fn("cublasLtMatmulPreferenceDestroy", Destroy, preference),

		fn("cublasLtMatmulAlgoGetHeuristic", Query, h, matmul, layout, layout, layout, layout, preference,
			i32, out(resultBytes).times(7).filled(9), out(4)),
		fn("cublasLtMatmul", Work, h, matmul, scalar, ptr, layout, ptr, layout, scalar, ptr, layout, ptr, layout,
			in(algorithmBytes), ptr, i64, stream),
	}
}

// The attributes of a product that are pointers to GPU memory, and the first that may be a pointer to something else.
var matmulPointers = []uint64{8, 11, 17, 18, 19, 20, 21, 23, 24, 36}

const matmulEmulation = 38

func matmulAttribute(args []Arg) (Param, error) {
	switch attribute, bytes := args[1].Word, args[3].Word; {
	case attribute >= matmulEmulation:
		return Param{}, fmt.Errorf("a remote GPU does not support attribute %d", attribute)
	case !slices.Contains(matmulPointers, attribute):
		return in(1).times(3), nil
	case bytes != 8:
		return Param{}, fmt.Errorf("attribute %d is a pointer, which does not have %d bytes", attribute, bytes)
	}
	return Param{Kind: Pointer, List: true}, nil
}
