package testenv

import (
	"path/filepath"
	"testing"
)

// SitePackages returns the folder of a tool set's Python packages.
func SitePackages(t testing.TB, tools string) string {
	t.Helper()
	found, _ := filepath.Glob(Conda(t, tools) + "/lib/python3.??/site-packages")
	if len(found) == 0 {
		t.Fatalf("the tool set %s has no Python", tools)
	}
	return found[0]
}

// NVIDIAHeaders returns the options with which a C compiler finds the headers of CUDA, and of the cuBLAS and the cuDNN
// that come with the oldest PyTorch.
func NVIDIAHeaders(t testing.TB) (options []string) {
	t.Helper()
	toolkit, _ := filepath.Glob(Conda(t, "cuda13") + "/targets/*/include")
	wheels, _ := filepath.Glob(SitePackages(t, "torch-oldest") + "/nvidia/*/include")
	for _, folder := range append(toolkit, wheels...) {
		options = append(options, "-isystem", folder)
	}
	return append(options, "-Wno-deprecated-declarations")
}
