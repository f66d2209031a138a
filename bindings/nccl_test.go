//go:build linux

package bindings

import (
	"debug/elf"
	"net"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

// ncclLayers lists libnccl's files from the bottom up. Any other holds only NCCL's functions.
var ncclLayers = []string{"errors", "cuda", "state", "schedule", "async", "group", "calls"}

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

func TestNCCLCases(t *testing.T) {
	program := compileNCCL(t, libraries(t))
	for _, args := range []string{
		"answers", "revocation", "settings",
		"grow", "grow_in_group", "grow_refusals", "grow_nonblocking", "grow_after_shrink", "grow_killed",
		"newcomer_lost killed", "newcomer_lost frozen", "member_lost killed", "member_lost frozen", "maker_lost killed", "maker_lost frozen",
	} {
		t.Run(args, func(t *testing.T) {
			run(t, []string{"TUTTI_IFACE=lo"}, append([]string{program}, strings.Fields(args)...)...)
		})
	}
	t.Run("bounds", func(t *testing.T) {
		log := run(t, []string{"TUTTI_IFACE=lo", "NCCL_DEBUG=INFO"}, program, "bounds")
		if got := strings.Join(regexp.MustCompile(`blocks=\d+`).FindAllString(log, -1), " "); got != "blocks=8 blocks=8 blocks=2 blocks=64" {
			t.Errorf("got %q in:\n%s", got, log)
		}
	})
	t.Run("comm_id", func(t *testing.T) {
		free, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		free.Close()
		run(t, []string{"TUTTI_IFACE=lo", "HOME=" + t.TempDir(), "NCCL_COMM_ID=" + free.Addr().String()}, program, "comm_id")
	})
}
