//go:build linux && !tutti_static

package libhost

import (
	"reflect"
	"sync"

	"github.com/ebitengine/purego"
)

func dlopen(path string) (uintptr, error) {
	return purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
}

func dlsym(library uintptr, name string) (uintptr, error) { return purego.Dlsym(library, name) }

// withDoubles has a Go function for each C function that takes doubles, by its address.
var withDoubles sync.Map

// callC calls a C function. The doubles travel in registers of their own, so their places among the words do not matter.
func callC(function uintptr, words []uintptr, doubles []float64) uintptr {
	if len(doubles) == 0 {
		result, _, _ := purego.SyscallN(function, words...)
		return result
	}
	args := make([]reflect.Value, 0, len(doubles)+len(words))
	for _, d := range doubles {
		args = append(args, reflect.ValueOf(d))
	}
	for _, w := range words {
		args = append(args, reflect.ValueOf(w))
	}
	typed, ok := withDoubles.Load(function)
	if !ok {
		var params []reflect.Type
		for _, a := range args {
			params = append(params, a.Type())
		}
		made := reflect.New(reflect.FuncOf(params, []reflect.Type{reflect.TypeFor[uintptr]()}, false))
		purego.RegisterFunc(made.Interface(), function)
		typed = made.Elem()
		withDoubles.Store(function, typed)
	}
	return uintptr(typed.(reflect.Value).Call(args)[0].Uint())
}
