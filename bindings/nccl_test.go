//go:build linux

package bindings

import (
	"debug/elf"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// ncclLayers lists libnccl's files from the bottom up. Any other holds only NCCL's functions.
var ncclLayers = []string{"errors", "cuda", "settings", "state", "schedule", "async", "group", "calls"}

func TestNCCLCallsPointDown(t *testing.T) {
	folder := t.TempDir()
	sources, _ := filepath.Glob(testenv.Path(t, "bindings/nccl") + "/*.c")
	cc := command(t, nil, append([]string{testenv.Program(t, "cc"), "-std=c11", "-Wall", "-Wextra", "-Werror", "-I", testenv.Path(t, "bindings/c"), "-c"}, sources...)...)
	cc.Dir = folder
	if out, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	definers, users := map[string]string{}, map[string][]string{}
	for _, source := range sources {
		name := strings.TrimSuffix(filepath.Base(source), ".c")
		object, err := elf.Open(filepath.Join(folder, name+".o"))
		if err != nil {
			t.Fatal(err)
		}
		symbols, _ := object.Symbols()
		object.Close()
		for _, s := range symbols {
			if s.Section == elf.SHN_UNDEF {
				users[s.Name] = append(users[s.Name], name)
			} else if elf.ST_BIND(s.Info) == elf.STB_GLOBAL {
				definers[s.Name] = name
			}
		}
	}
	layer := func(name string) uint { return uint(slices.Index(ncclLayers, name)) }
	for symbol, definer := range definers {
		for _, user := range users[symbol] {
			if layer(definer) >= layer(user) {
				t.Errorf("%s.c calls %s of %s.c", user, symbol, definer)
			}
		}
	}
	if len(users["submit"]) == 0 {
		t.Error("found no calls between the files")
	}
}
