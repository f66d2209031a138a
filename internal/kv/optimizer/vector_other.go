//go:build !amd64

package optimizer

var kernels [loops]kernel
