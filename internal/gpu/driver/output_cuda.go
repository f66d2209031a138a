//go:build linux && !tutti_static

package driver

import (
	"unsafe"

	"github.com/ebitengine/purego"
)

// UnbufferOutput has the C library write at once what the driver prints for kernels.
func UnbufferOutput() {
	stdout, errFile := purego.Dlsym(purego.RTLD_DEFAULT, "stdout")
	setbuf, errFunction := purego.Dlsym(purego.RTLD_DEFAULT, "setbuf")
	if errFile == nil && errFunction == nil {
		purego.SyscallN(setbuf, **(**uintptr)(unsafe.Pointer(&stdout)), 0)
	}
}
