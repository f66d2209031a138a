package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"
)

// version is set by the linker for a release. Other builds have the version that Go gave the module.
var version string

type versionCommand struct{}

func (versionCommand) Run() error {
	module := "(unknown)"
	if info, ok := debug.ReadBuildInfo(); ok {
		module = info.Main.Version
	}
	_, err := fmt.Printf("tutti %s %s %s/%s\n", cmp.Or(version, module), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return err
}
