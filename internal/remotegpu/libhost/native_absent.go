//go:build !linux || tutti_static

package libhost

import "errors"

var errAbsent = errors.New("this build of tutti cannot load libraries")

func dlopen(string) (uintptr, error)         { return 0, errAbsent }
func dlsym(uintptr, string) (uintptr, error) { return 0, errAbsent }

// callC is never reached, since no function can be found.
func callC(uintptr, []uintptr, []float64) uintptr { panic(errAbsent) }
