//go:build linux && !tutti_static

package verbs

import (
	"fmt"

	"github.com/ebitengine/purego"
)

// openLibrary returns a function that finds the library's symbols, or 0.
func openLibrary() (func(name string) uintptr, error) {
	lib, err := purego.Dlopen("libibverbs.so.1", purego.RTLD_NOW|purego.RTLD_GLOBAL)
	if err != nil {
		return nil, fmt.Errorf("libibverbs cannot be loaded (%w); install rdma-core (on Debian, ibverbs-providers)", err)
	}
	return func(name string) uintptr {
		addr, _ := purego.Dlsym(lib, name)
		return addr
	}, nil
}

// invoke calls a C function. It allocates nothing if args is on the heap already.
func invoke(fn uintptr, args []uintptr) uintptr {
	result, _, _ := purego.SyscallN(fn, args...)
	return result
}
