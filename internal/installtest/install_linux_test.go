package installtest

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/manual"
)

// promised returns what an example says that it prints, in the comment of its last line.
func promised(example string) string {
	return regexp.MustCompile(`(?://|#) (.*\n)$`).FindStringSubmatch(example)[1]
}

// torchEnvironment starts a script in a new environment, which takes only PyTorch and pip from the installed one.
const torchEnvironment = `"$TORCH_PYTHON" -m venv --without-pip --system-site-packages ~/venv && . ~/venv/bin/activate` + "\n"

// The README's commands run in a clone, as they are written.
func TestFromAClone(t *testing.T) {
	readme := manual.Blocks(t, "README.md")
	if len(readme) != 3 || len(readme["sh"]) != 4 || len(readme["go"]) != 1 || len(readme["python"]) != 2 {
		t.Fatalf("the README has blocks that this test does not run: %q", readme)
	}
	forEachUser(t, func(t *testing.T, u *user) {
		u.sh(`git clone --quiet "https://$1"`, module)
		// make test only says what it would do, for it would start this test again.
		expect(t, u.sh("cd tutti; export MAKEFLAGS=--dry-run\n"+readme["sh"][0]), 1, benchPassed, "go test -count=1 -timeout 20m ./...\n")

		u.save("tutti/average/main.go", `package main; import ("context"; "fmt"; "log"; "`+module+`"); func main() {`+"\n"+readme["go"][0]+"}\n")
		expect(t, u.sh("cd tutti\n"+readme["sh"][3]), 4, promised(readme["go"][0]))

		u.save("tutti/train.py", readme["python"][0])
		if u.id != os.Geteuid() { // compiling the backend once is enough
			out := u.sh(torchEnvironment+`python -m pip install --quiet "git+https://$1"`+"\n"+loadsNCCL, module)
			expect(t, out, 1, "/site-packages/tutti/lib/libnccl.so.2\n")
			u.sh("make -C tutti lib")
		} else {
			out := u.sh(torchEnvironment + "cd tutti\n" + readme["sh"][1] + "CXX=false tutti run -n 2 -- python train.py")
			expect(t, out, 4, promised(readme["python"][0]))
			expect(t, out, 1, "that is done once, into "+u.home+"/.cache/tutti/torch")

			u.save("elastic.py", readme["python"][1])
			expect(t, u.sh(". ~/venv/bin/activate\n"+readme["sh"][2]), 2, promised(readme["python"][1]))
		}

		linkC(t, u, "tutti", "export PKG_CONFIG_PATH=~/tutti/build/lib/pkgconfig")
	})
}

func TestFromTheArchives(t *testing.T) {
	forEachUser(t, func(t *testing.T, u *user) {
		out := u.sh(`cd "$DIST"` + "\n" + manual.Blocks(t, "docs/guide/install.md")["sh"][0])
		expect(t, out, 5, ": OK\n")
		expect(t, out, 1, benchPassed)
		version := regexp.MustCompile(`tutti-(.*)-source`).FindStringSubmatch(out)[1]
		expect(t, out, 1, "tutti "+version)

		// The command finds its libraries through a link, too.
		u.sh(`mkdir -p go/bin source && ln -s ~/opt/tutti/bin/tutti go/bin && tar -xf "$DIST"/*-source.tar.gz -C source --strip-components=1`)
		expect(t, u.sh(loadsNCCL), 1, "/opt/tutti/lib/libnccl.so.2\n")
		expect(t, u.sh(listsRuntimes+" ~/opt/tutti"), 2, "/opt/tutti/lib/remote/../libtutti.so (")
		linkC(t, u, "source", "export PKG_CONFIG_PATH=~/opt/tutti/lib/pkgconfig")
		firstProgram(t, u, "../source")

		// With nothing but the environment in PATH, there is no compiler: the wheel's own build of the backend has to load.
		const install = `PATH=~/venv/bin; python -m pip install --quiet "$DIST"/tutti-*_x86_64.whl` + "\n"
		train := manual.Blocks(t, "README.md")["python"][0]
		u.save("train.py", train)
		expect(t, u.sh(torchEnvironment+install+"tutti run -n 2 -- python train.py"), 2, promised(train))
		expect(t, u.sh("PATH=~/venv/bin:/usr/bin:/bin\n"+loadsNCCL), 1, "/site-packages/tutti/lib/libnccl.so.2\n")

		out = u.sh(`"$OLDEST_PYTHON" -m venv --clear ~/venv` + "\n" + install + `tutti run -n 2 -- python -c '
import sys, tutti, tutti.kvstore
with tutti.join() as comm:
    comm.barrier()
    print(comm.size, "ranks on", sys.version_info[:2])'`)
		expect(t, out, 2, "2 ranks on (3, 10)")
	})
}

const loadsNCCL = `tutti run --nccl -- grep -m 1 libnccl /proc/self/maps`

const listsRuntimes = `sh -c 'ldd "$0"/lib/remote/libcudart.so.12 "$0"/lib/remote/libcudart.so.13'`

// linkC builds and runs the manual's C program, and then the library's test program from a copy of the source.
// That checks its own results.
func linkC(t *testing.T, u *user, source, setup string) {
	page := manual.Blocks(t, "docs/reference/c.md")
	u.save("sum.c", page["c"][0])
	expect(t, u.sh(setup+"\n"+page["sh"][0]), 4, "4 ranks\n")
	u.sh(setup+`
		cc -pthread "$1/bindings/testdata/library.c" $(pkg-config --cflags --libs tutti)
		tutti run -n 3 -- ./a.out collectives`, source)
}

// firstProgram makes the Go guide's new module, against a copy of the source.
func firstProgram(t *testing.T, u *user, source string) {
	page := manual.Blocks(t, "docs/guide/go.md")
	u.save("hello/main.go", page["go"][0])
	manual.Replay(t, strings.Replace(page["console"][0], "$ go get", "$ go mod edit -replace "+module+"="+source+"\n$ go get", 1), u.after("cd hello"))
}
