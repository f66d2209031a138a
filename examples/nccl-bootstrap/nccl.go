//go:build linux && !tutti_static

package main

import (
	"fmt"

	"github.com/ebitengine/purego"
)

const (
	ncclSum     = 0
	ncclFloat32 = 7
)

type uniqueID struct{ Bytes [128]byte }

// A library is the few functions of NCCL that an all-reduce takes.
type library struct {
	getVersion     func(version *int32) int32
	getUniqueID    func(id *uniqueID) int32
	commInitRank   func(comm *uintptr, size int32, id uniqueID, rank int32) int32
	allReduce      func(src, dst, count uintptr, typ, op int32, comm, stream uintptr) int32
	commDestroy    func(comm uintptr) int32
	getErrorString func(status int32) string
}

// bind loads a shared library, and points each of functions at the one of its name.
func bind(name string, functions map[string]any) error {
	handle, err := purego.Dlopen(name, purego.RTLD_NOW)
	if err != nil {
		return err
	}
	for name, function := range functions {
		address, err := purego.Dlsym(handle, name)
		if err != nil {
			return err
		}
		purego.RegisterFunc(function, address)
	}
	return nil
}

func loadNCCL(name string) (*library, error) {
	var l library
	err := bind(name, map[string]any{
		"ncclGetVersion": &l.getVersion, "ncclGetUniqueId": &l.getUniqueID, "ncclCommInitRank": &l.commInitRank,
		"ncclAllReduce": &l.allReduce, "ncclCommDestroy": &l.commDestroy, "ncclGetErrorString": &l.getErrorString,
	})
	if err != nil {
		return nil, fmt.Errorf("cannot load NCCL: %w; name it with -library (PyTorch has it in site-packages/nvidia/nccl/lib)", err)
	}
	return &l, nil
}

func (l *library) check(status int32) error {
	if status != 0 {
		return fmt.Errorf("NCCL: %s", l.getErrorString(status))
	}
	return nil
}

// makeCurrent does what cudaSetDevice does.
func makeCurrent(ordinal int) error {
	var retain func(context *uintptr, device int32) int32
	var setCurrent func(context uintptr) int32
	if err := bind("libcuda.so.1", map[string]any{"cuDevicePrimaryCtxRetain": &retain, "cuCtxSetCurrent": &setCurrent}); err != nil {
		return err
	}
	var context uintptr
	if retain(&context, int32(ordinal)) != 0 || setCurrent(context) != 0 {
		return fmt.Errorf("cannot make GPU %d current", ordinal)
	}
	return nil
}
