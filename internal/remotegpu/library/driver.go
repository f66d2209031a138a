package library

// driver has the driver's functions that only compute an answer. The others are package cudart's.
var driver = &Library{Name: "NVIDIA's driver", File: "libcuda.so.1", Functions: []*Function{
	fn("cuTensorMapEncodeTiled", Query, out(128), i32, i32, ptr, in(8).times(2), Param{Kind: In, Size: 8, Count: 2, Fewer: 1},
		in(4).times(2), in(4).times(2), i32, i32, i32, i32),
}}
