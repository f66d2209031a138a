//go:build cgo && linux

package main

/*
extern char **environ;
static inline char **environment(void) { return environ; }
*/
import "C"

import (
	"os"
	"strings"
	"unsafe"
)

// adoptEnvironment makes Go see the program's present variables, and not those that the process began with.
func adoptEnvironment() {
	present := map[string]string{}
	for p := C.environment(); p != nil && *p != nil; p = (**C.char)(unsafe.Add(unsafe.Pointer(p), unsafe.Sizeof(*p))) {
		name, value, _ := strings.Cut(C.GoString(*p), "=")
		present[name] = value
	}
	for _, entry := range os.Environ() {
		name, value, _ := strings.Cut(entry, "=")
		if now, ok := present[name]; !ok {
			os.Unsetenv(name)
		} else if now == value {
			delete(present, name)
		}
	}
	for name, value := range present {
		os.Setenv(name, value)
	}
}
