package installtest

import (
	"bytes"
	"context"
	"debug/elf"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/testenv"
)

// scratch is a folder that any user can enter.
var scratch string

func TestMain(m *testing.M) {
	var err error
	if scratch, err = os.MkdirTemp("", "installtest"); err == nil {
		defer os.RemoveAll(scratch)
		err = os.Chmod(scratch, 0o755)
	}
	if err != nil {
		panic(err)
	}
	m.Run()
}

var (
	releasing sync.Once
	released  bool
)

// release runs make dist, once and for the one PyTorch that the users have, and returns the folder of its files. Beside it, the source is unpacked in "origin",
// and committed there: the checkout itself may have no history, or changes that are not committed.
func release(t *testing.T) string {
	if testing.Short() {
		t.Skip("builds a release")
	} else if runtime.GOARCH != "amd64" {
		t.Skip("needs an amd64 processor")
	}
	for _, program := range []string{"make", "cc", "git"} {
		testenv.Program(t, program)
	}
	testenv.Conda(t, "dist")
	testenv.Conda(t, "headers")
	releasing.Do(func() {
		bash(t, `
			cd "$1"
			torch=$("$3/bin/python" -c 'import importlib.metadata as m; print(*m.version("torch").split(".")[:2], sep=".")')
			make dist core BUILD="$2" TORCH="$torch" # core only fills Go's cache for the users
			go mod download && go mod graph >/dev/null
			cd "$2" && mkdir origin && tar -xf dist/tutti-*-source.tar.gz -C origin --strip-components=1
			export GIT_CONFIG_GLOBAL=/dev/null && unset GIT_DIR GIT_INDEX_FILE GIT_WORK_TREE
			cd origin && git init -q -b main && git add . && git -c user.name=test -c user.email=test@example.com commit -qm Source
			chmod -R a+rX "$2"`,
			testenv.Path(t, "."), scratch, testenv.Conda(t, "pytorch"))
		released = true
	})
	if !released {
		t.Fatal("make dist has failed")
	}
	return filepath.Join(scratch, "dist")
}

// run returns all that a command prints, and ends the test if it fails.
func run(t *testing.T, argv ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.WaitDelay = time.Second
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s\n%v from: %s", out, err, strings.Join(argv, " "))
	}
	return string(out)
}

func bash(t *testing.T, script string, args ...string) string {
	t.Helper()
	return run(t, append([]string{"bash", "-euo", "pipefail", "-c", script, "bash"}, args...)...)
}

// expect checks that out has each text so many times.
func expect(t *testing.T, out string, times int, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if got := strings.Count(out, text); got != times {
			t.Errorf("%q is there %d times, want %d:\n%s", text, got, times, out)
		}
	}
}

const benchPassed = ": 0 OK"

// Each processor's archive and wheel must work with the oldest glibc that they promise.
func TestOldestGlibc(t *testing.T) {
	dist, tools := release(t), testenv.Conda(t, "dist")
	t.Parallel()
	for arch, machine := range map[string]string{"amd64": "x86_64", "arm64": "aarch64"} {
		t.Run(arch, func(t *testing.T) {
			dir := t.TempDir()
			out := bash(t, `"$1/bin/auditwheel" show "$2"/tutti-*-manylinux_2_28_$3.whl`, testenv.Conda(t, "checkers"), dist, machine)
			var minor int
			_, verdict, _ := strings.Cut(strings.Join(strings.Fields(out), " "), "constrains the platform tag to ")
			if _, err := fmt.Sscanf(verdict, `"manylinux_2_%d_`+machine, &minor); err != nil || minor > 28 {
				t.Errorf("the wheel is not manylinux_2_28:\n%s", out)
			}

			bash(t, `cd "$1" && mkdir archive && tar -xf "$2"/tutti-*-linux-$3.tar.gz -C archive --strip-components=1 &&
				"$5/bin/python" -m zipfile --extract "$2"/tutti-*_$4.whl wheel`, dir, dist, arch, machine, tools)
			checkNeeds(t, dir+"/wheel/tutti/lib")
			checkLibraries(t, dir+"/archive", dir+"/wheel/tutti", tools, testenv.Path(t, ".")+"/")

			// qemu takes the loader and the libraries from the sysroot. It does not follow an exec, so ranks start by hand.
			out = bash(t, `
				cd "$1"
				cp "$5"/{library.c,check.h} .
				"$2/bin/$3-conda-linux-gnu-gcc" -pthread library.c $(PKG_CONFIG_PATH=archive/lib/pkgconfig pkg-config --cflags --libs tutti)
				sysroot=$2/$3-conda-linux-gnu/sysroot
				old=("$4" -L "$sysroot" -E LD_LIBRARY_PATH="$sysroot/lib64")
				"${old[@]}" archive/bin/tutti version
				"$6" run -n 2 --unmarked -- "${old[@]}" archive/bin/tutti bench all_reduce -e 1M -f 32 --batches 1
				"$6" run -n 3 -- "${old[@]}" ./a.out collectives`,
				dir, tools, machine, testenv.Program(t, "qemu-"+machine), testenv.Path(t, "bindings/testdata"), testenv.Build(t, "cmd/tutti"))
			expect(t, out, 1, "linux/"+arch, benchPassed)
		})
	}
}

// checkNeeds checks that a wheel's libraries need only each other, the system's and PyTorch's, which auditwheel does not know.
func checkNeeds(t *testing.T, folder string) {
	allowed := regexp.MustCompile(`^(lib(c|dl|m|pthread|resolv|gcc_s|stdc\+\+|tutti|c10|torch_cpu)|ld-linux.*)\.so`)
	libraries, _ := filepath.Glob(folder + "/*.so*")
	nested, _ := filepath.Glob(folder + "/*/*.so*")
	for _, path := range append(libraries, nested...) {
		file, err := elf.Open(path)
		if err != nil {
			t.Fatal(err)
		}
		needed, err := file.ImportedLibraries()
		file.Close()
		if others := slices.DeleteFunc(needed, allowed.MatchString); err != nil || len(others) > 0 {
			t.Errorf("%s needs %q (%v)", path, others, err)
		}
	}
}

// checkLibraries checks that the wheel has the archive's libraries, and that they name no folder of the machine that built them.
func checkLibraries(t *testing.T, archive, wheel string, folders ...string) {
	seen := 0
	err := fs.WalkDir(os.DirFS(archive), "lib", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() || !strings.Contains(name, ".so") {
			return err
		}
		seen++
		library, err := os.ReadFile(filepath.Join(archive, name))
		if err != nil {
			return err
		}
		if same, err := os.ReadFile(filepath.Join(wheel, name)); err != nil || !bytes.Equal(library, same) {
			t.Errorf("the wheel lacks the archive's %s (%v)", name, err)
		}
		for _, folder := range folders {
			if bytes.Contains(library, []byte("\x00"+folder)) {
				t.Errorf("%s names %s", name, folder)
			}
		}
		file, err := elf.NewFile(bytes.NewReader(library))
		if err != nil {
			return err
		}
		for _, tag := range []elf.DynTag{elf.DT_RPATH, elf.DT_RUNPATH} {
			paths, _ := file.DynString(tag)
			for _, path := range filepath.SplitList(strings.Join(paths, ":")) {
				if !strings.HasPrefix(path, "$ORIGIN") {
					t.Errorf("%s looks for libraries in %q", name, path)
				}
			}
		}
		return nil
	})
	if err != nil || seen < 3 {
		t.Errorf("found %d libraries: %v", seen, err)
	}
}

func TestStaticBuildInAnEmptyChroot(t *testing.T) {
	if testing.Short() {
		t.Skip("builds the command")
	}
	testenv.Root(t)
	t.Parallel()
	root := t.TempDir()
	bash(t, `cd "$1" && CGO_ENABLED=0 go build -trimpath -buildvcs=false -tags tutti_static -o "$2" ./cmd/tutti && chmod -R a+rX "$2"`,
		testenv.Path(t, "."), root)
	for _, id := range []string{"0:0", "65534:65534"} {
		out := bash(t, `exec unshare --net sh -c '"$0" link set lo up && exec env -i "$@"' "$@"`,
			testenv.Program(t, "ip"), testenv.Program(t, "chroot"), "--userspec="+id, root, "/tutti", "bench", "all_reduce", "-e", "1M", "-f", "32")
		expect(t, out, 1, "2 ranks", "shm", benchPassed)
	}
}
