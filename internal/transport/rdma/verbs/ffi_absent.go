//go:build !linux || tutti_static

package verbs

import "errors"

func openLibrary() (func(name string) uintptr, error) {
	return nil, errors.New("this build has no RDMA; build for Linux, without the tag tutti_static")
}

func invoke(uintptr, []uintptr) uintptr { panic("verbs: called with no library") }
