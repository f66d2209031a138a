package library

import "slices"

// blasHandle also serves cuBLASLt, whose manual allows that.
var blasHandle = &Type{
	Name: "cublasHandle_t", Create: "cublasCreate_v2", SetStream: "cublasSetStream_v2",
	Settings: []string{"cublasSetMathMode", "cublasSetPointerMode_v2", "cublasSetSmCountTarget"},
}

var blas = &Library{Name: "cuBLAS 13", File: "libcublas.so.13", Package: "nvidia-cublas", Needs: blasLt, Noted: true, Functions: blasFunctions()}

func blasFunctions() []*Function {
	h := handle(blasHandle)
	all := []*Function{
		fn("cublasCreate_v2", Create, created(blasHandle)),
		fn("cublasDestroy_v2", Destroy, h),
		fn("cublasGetVersion_v2", Query, h, out(4)),
		fn("cublasSetStream_v2", SetStream, h, stream).of("cublasSetWorkspace_v2"),
		fn("cublasGetStream_v2", GetStream, h, out(8)),
		fn("cublasSetWorkspace_v2", Set, h, ptr, i64),
		fn("cublasSetMathMode", Set, h, i32),
		fn("cublasGetMathMode", Get, h, out(4)).of("cublasSetMathMode"),
		fn("cublasSetPointerMode_v2", Set, h, i32),
		fn("cublasGetPointerMode_v2", Get, h, out(4)).of("cublasSetPointerMode_v2"),
		fn("cublasSetSmCountTarget", Set, h, i32),

		fn("cublasSgemmEx", Work, h, i32, i32, i32, i32, i32, scalar, ptr, i32, i32, ptr, i32, i32, scalar, ptr, i32, i32),
		fn("cublasGemmEx", Work, h, i32, i32, i32, i32, i32, scalar, ptr, i32, i32, ptr, i32, i32, scalar, ptr, i32, i32, i32, i32),
		fn("cublasGemmStridedBatchedEx", Work, h, i32, i32, i32, i32, i32,
			scalar, ptr, i32, i32, i64, ptr, i32, i32, i64, scalar, ptr, i32, i32, i64, i32, i32, i32),
		fn("cublasDotEx", Work, h, i32, ptr, i32, i32, ptr, i32, i32, ptr, i32, i32),
	}
	for _, name := range []string{"Sdot", "Ddot", "Cdotu", "Cdotc", "Zdotu", "Zdotc"} {
		all = append(all, fn("cublas"+name+"_v2", Work, h, i32, ptr, i32, ptr, i32, ptr))
	}
	for _, prefix := range []string{"cublasS", "cublasD", "cublasC", "cublasZ"} {
		trsm := []Param{h, i32, i32, i32, i32, i32, i32, scalar, ptr, i32, ptr, i32}
		all = append(all,
			fn(prefix+"gemv_v2", Work, h, i32, i32, i32, scalar, ptr, i32, ptr, i32, scalar, ptr, i32),
			fn(prefix+"gemm_v2", Work, h, i32, i32, i32, i32, i32, scalar, ptr, i32, ptr, i32, scalar, ptr, i32),
			fn(prefix+"gemmStridedBatched", Work, h, i32, i32, i32, i32, i32, scalar, ptr, i32, i64, ptr, i32, i64, scalar, ptr, i32, i64, i32),
			fn(prefix+"trsm_v2", Work, trsm...),
			fn(prefix+"trsmBatched", Work, slices.Concat(trsm, []Param{i32})...))
	}
	return all
}
