//go:build linux && !tutti_static

package bindings

import (
	"bufio"
	"debug/elf"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tutti/tutti/internal/remotegpu/remotetest"
	"github.com/tutti/tutti/internal/remotegpu/server"
	"github.com/tutti/tutti/internal/testenv"
)

// A toolkit is a version of CUDA, and a way to compile with it.
type toolkit struct{ major, tools, defaultStream string }

var toolkits = []toolkit{{"12", "cuda", "per-thread"}, {"13", "cuda13", "legacy"}}

func (k toolkit) library(t *testing.T) string {
	return testenv.Conda(t, k.tools) + "/lib/libcudart.so." + k.major
}

func (k toolkit) compile(t *testing.T, source, runtime string) string {
	program := filepath.Join(t.TempDir(), "program")
	run(t, nil, testenv.Conda(t, k.tools)+"/bin/nvcc", "--compiler-bindir", testenv.Program(t, "g++"), "--std=c++17",
		"--extended-lambda", "--cudart="+runtime, "--default-stream="+k.defaultStream, "--generate-code=arch=compute_90,code=compute_90",
		"--library-path", filepath.Dir(k.library(t)), "-o", program, source)
	return program
}

// remoteEnv returns the variables with which a program finds tutti's runtime, and then more.
func remoteEnv(t *testing.T, more ...string) []string {
	return append([]string{"LD_LIBRARY_PATH=" + libraries(t) + "/remote"}, more...)
}

// answers returns what NVIDIA's runtime prints on a GPU, for each case that the fake can run.
func answers(t *testing.T) map[string]string {
	text, err := os.ReadFile("testdata/runtime/answers.txt")
	if err != nil {
		t.Fatal(err)
	}
	cases := map[string]string{}
	for _, part := range regexp.MustCompile(`(?m)^== `).Split(string(text), -1)[1:] {
		if name, lines, ok := strings.Cut(part, "\n"); ok && !strings.HasPrefix(name, "real_") {
			cases[name] = lines
		}
	}
	return cases
}

func expectLines(t *testing.T, got, want string) {
	t.Helper()
	gotLines, wantLines := strings.Split(got+"(end)", "\n"), strings.Split(want+"(end)", "\n")
	for i := range min(len(gotLines), len(wantLines)) {
		if gotLines[i] != wantLines[i] {
			t.Errorf("line %d:\n got %s\nwant %s", i+1, gotLines[i], wantLines[i])
		}
	}
}

// play runs a case of the program, and returns its answers and its messages. meet gets each line at which the case waits.
func play(t *testing.T, env []string, program, name string, meet func(line string)) (out, messages string) {
	t.Helper()
	var lines, stderr strings.Builder
	cmd := command(t, env, program, name)
	cmd.Stderr = &stderr
	stdin, _ := cmd.StdinPipe()
	stdout, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	for scanner := bufio.NewScanner(stdout); scanner.Scan(); {
		if line, waits := strings.CutPrefix(scanner.Text(), "waiting: "); waits {
			meet(line)
			io.WriteString(stdin, "\n")
		} else {
			lines.WriteString(line + "\n")
		}
	}
	if err := cmd.Wait(); err != nil {
		t.Fatalf("%s: %v\n%s%s", name, err, &lines, &stderr)
	}
	return lines.String(), stderr.String()
}

func TestRuntime(t *testing.T) {
	for _, k := range toolkits {
		t.Run(k.major, func(t *testing.T) {
			libraries(t)
			t.Parallel()
			program, lender := k.compile(t, "testdata/runtime/main.cu", "shared"), serve(t)
			env, cases := remoteEnv(t, lender.Env()...), answers(t)
			for _, name := range slices.Sorted(maps.Keys(cases)) {
				t.Run(name, func(t *testing.T) {
					got, _ := play(t, env, program, name, nil)
					expectLines(t, got, cases[name])
				})
			}
			t.Run("error_names", func(t *testing.T) {
				want, _ := play(t, []string{"LD_LIBRARY_PATH=" + filepath.Dir(k.library(t))}, program, "error_names", nil)
				got, _ := play(t, env, program, "error_names", nil)
				for line := range strings.Lines(want) {
					if !strings.Contains(got, line) {
						t.Errorf("NVIDIA's runtime has %s", line)
					}
				}
			})
			t.Run("refusals", func(t *testing.T) { testRefusals(t, env, program) })
			t.Run("two_gpus", func(t *testing.T) {
				got, _ := play(t, env, program, "two_gpus", nil)
				expectValues(t, got, "1 0 cudaErrorInvalidResourceHandle 5")
			})
			t.Run("forked", func(t *testing.T) {
				got, messages := play(t, env, program, "forked", nil)
				expectValues(t, got, "cudaSuccess 5 cudaErrorInitializationError 5")
				expectMentions(t, messages, "was forked")
			})
			t.Run("signalled", func(t *testing.T) {
				got, _ := play(t, env, program, "signalled", nil)
				expectValues(t, got, "1")
			})
			t.Run("far_ahead", func(t *testing.T) {
				got, _ := play(t, env, program, "far_ahead", nil)
				expectValues(t, got, "1 cudaErrorNotReady 1")
			})
			t.Run("quota", func(t *testing.T) {
				got, _ := play(t, remoteEnv(t, remotetest.Serve(t, server.Config{Quota: 64 << 20}).Env()...), program, "quota", nil)
				expectValues(t, got, "64 cudaErrorMemoryAllocation cudaSuccess")
			})
			t.Run("under tutti run", func(t *testing.T) {
				nvidia := []string{"LD_LIBRARY_PATH=" + filepath.Dir(k.library(t)), "TUTTI_GPU_TOKEN=" + lender.Config.Token}
				expectLines(t, run(t, nvidia, libraries(t)+"/../tutti", "run", "--gpu", lender.Config.Addr, "--", program, "graphs"), cases["graphs"])
			})
			t.Run("batches", func(t *testing.T) { testBatches(t, program) })
			t.Run("lost", func(t *testing.T) { testLost(t, program) })
		})
	}
}

// expectValues checks what follows the colon of each line.
func expectValues(t *testing.T, out, want string) {
	t.Helper()
	if got := strings.Fields(regexp.MustCompile(`.*: `).ReplaceAllString(out, "")); !slices.Equal(got, strings.Fields(want)) {
		t.Errorf("got\n%swant %s", out, want)
	}
}

func expectMentions(t *testing.T, messages string, mentions ...string) {
	t.Helper()
	for _, want := range mentions {
		if !strings.Contains(messages, want) {
			t.Errorf("no mention of %q in\n%s", want, messages)
		}
	}
}

func testRefusals(t *testing.T, env []string, program string) {
	const no = "cudaErrorNotSupported "
	got, messages := play(t, env, program, "refusals", nil)
	expectValues(t, got, no+no+"0 "+strings.Repeat(no, 6)+"cudaErrorStreamCaptureInvalidated 1")
	expectMentions(t, messages, "tutti: cudaMallocManaged: a remote GPU does not support managed memory\n",
		"cudaIpcGetMemHandle", "capture it from a stream", "cudaDeviceSetLimit", "launch attribute 1", "graphs cannot allocate")
}

func TestRunRefusesAStaticRuntime(t *testing.T) {
	tutti, source := libraries(t)+"/../tutti", filepath.Join(t.TempDir(), "static.cu")
	if err := os.WriteFile(source, []byte("__global__ void k() {}\nint main() {}\n"), 0o666); err != nil {
		t.Fatal(err)
	}
	lender := serve(t)
	out, err := command(t, lender.Env(), tutti, "run", "--gpu", lender.Config.Addr, "--", toolkits[0].compile(t, source, "static")).CombinedOutput()
	if err == nil || !strings.Contains(string(out), "--cudart=shared") {
		t.Errorf("got %v: %s", err, out)
	}
}

// A pausedWriter holds back what is written to it while it is locked.
type pausedWriter struct {
	*sync.Mutex
	to io.Writer
}

func (g pausedWriter) Write(b []byte) (int, error) {
	g.Lock()
	defer g.Unlock()
	return g.to.Write(b)
}

// holdAnswers returns what play needs to hold a server's answers back from the line "ready" to the next.
func holdAnswers(t *testing.T, lender *remotetest.Server) (env []string, meet func(line string)) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	var held sync.Mutex
	go func() {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		defer client.Close()
		if upstream, err := net.Dial("tcp", lender.Config.Addr); err == nil {
			defer upstream.Close()
			go io.Copy(pausedWriter{&held, client}, upstream)
			io.Copy(upstream, client)
		}
	}()
	return remoteEnv(t, append(lender.Env(), "TUTTI_GPU="+listener.Addr().String())...), func(line string) {
		if line == "ready" {
			held.Lock()
		} else {
			held.Unlock()
		}
	}
}

// Calls that need no answer must return while the server's answers are held back.
func testBatches(t *testing.T, program string) {
	env, meet := holdAnswers(t, serve(t))
	got, _ := play(t, env, program, "batches", meet)
	expectValues(t, got, "cudaErrorNotReady 0 3")
}

func testLost(t *testing.T, program string) {
	lender := serve(t)
	env := remoteEnv(t, lender.Env()...)
	got, messages := play(t, env, program, "lost", func(string) { lender.Close() })
	expectValues(t, got, "cudaErrorDevicesUnavailable cudaErrorDevicesUnavailable")
	expectMentions(t, messages, "lost the GPU server at "+lender.Config.Addr)

	other := serve(t)
	for mention, env := range map[string][]string{
		"tutti run --gpu HOST:PORT": remoteEnv(t, "TUTTI_GPU="),
		"different token":           remoteEnv(t, append(other.Env(), "TUTTI_GPU_TOKEN=not the server's")...),
	} {
		got, messages := play(t, env, program, "unreachable", nil)
		expectValues(t, got, "cudaErrorNoDevice 0 cudaErrorNoDevice cudaSuccess 0")
		expectMentions(t, messages, mention)
	}
}

// exports returns a library's functions, each with its version.
func exports(t *testing.T, path string) map[string]string {
	file, err := elf.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	symbols, err := file.DynamicSymbols()
	if err != nil {
		t.Fatal(err)
	}
	versions := map[string]string{}
	for _, s := range symbols {
		if s.Section != elf.SHN_UNDEF && elf.ST_TYPE(s.Info) == elf.STT_FUNC {
			versions[s.Name] = s.Version
		}
	}
	return versions
}

// A program starts only if every function that it binds exists.
func TestRuntimeSymbols(t *testing.T) {
	for _, k := range toolkits {
		own := exports(t, libraries(t)+"/remote/libcudart.so."+k.major)
		for name, version := range exports(t, k.library(t)) {
			if own[name] != version {
				t.Errorf("CUDA %s: %s has the version %q, want %q", k.major, name, own[name], version)
			}
		}
	}
}

func TestNCCLOnRemoteGPU(t *testing.T) {
	program, lender := compileNCCL(t, libraries(t)), serve(t)
	for _, args := range []string{
		"one_thread gpu", "reductions gpu", "split gpu", "endings gpu", "grow_in_group gpu", "revocation gpu",
		"group_streams", "own_stream", "finalize_waits", "nonblocking_calls", "group_order", "group_order_of_ranks", "graph",
		"alloc_after_abort",
	} {
		t.Run(args, func(t *testing.T) {
			env := remoteEnv(t, append(lender.Env(), "TUTTI_IFACE=lo", "TUTTI_GPU_JOB="+args)...)
			run(t, env, append([]string{program}, strings.Fields(args)...)...)
		})
	}
	t.Run("two servers", func(t *testing.T) {
		first, second := serve(t), serve(t)
		env := append(first.Env(), "TUTTI_IFACE=lo", "TUTTI_GPU_JOB=one", "TEST_SECOND_GPU="+second.Config.Addr, "TEST_SECOND_TOKEN="+second.Config.Token)
		_, messages := play(t, remoteEnv(t, env...), program, "group_order", nil)
		expectMentions(t, messages, "as separate jobs") // both servers lend the same GPU
	})
}

func TestNCCLWithLocalAndRemoteRanks(t *testing.T) {
	lib, folder := libraries(t), t.TempDir()
	core, overlay := folder+"/libtutti-core.so", folder+"/overlay.json"
	added, err := json.Marshal(map[string]map[string]string{"Replace": {"c/core/local_gpu.go": "testdata/local_gpu.go"}})
	if err := errors.Join(err, os.WriteFile(overlay, added, 0o666), os.Symlink(core, folder+"/libcuda.so.1")); err != nil {
		t.Fatal(err)
	}
	run(t, nil, "cp", lib+"/libtutti.so", lib+"/libnccl.so.2", folder)
	run(t, []string{"CGO_ENABLED=1"}, "go", "build", "-trimpath", "-buildvcs=false", "-buildmode=c-shared", "-ldflags=-w", "-overlay", overlay, "-o", core, "./c/core")
	env := append(serve(t).Env(), "LD_LIBRARY_PATH="+folder+":"+lib+"/remote", "TEST_LOCAL_RUNTIME="+core, "TUTTI_IFACE=lo", "TUTTI_GPU_JOB=mixed")
	run(t, env, compileNCCL(t, folder), "mixed")
}
