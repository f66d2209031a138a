//go:build linux && !tutti_static

package main

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/launch"
	"github.com/tutti/tutti/internal/remotegpu"
	"github.com/tutti/tutti/internal/remotegpu/server"
	"github.com/tutti/tutti/internal/testenv"
)

// With the arguments of tutti gpu, or under the name tutti, the test's program is that command, on a fake GPU.
func init() {
	if len(os.Args) > 1 && os.Args[1] == "gpu" || filepath.Base(os.Args[0]) == "tutti" {
		gpuHost = &gputest.Host{}
		os.Exit(execute())
	}
}

// serveFake starts tutti gpu serve, and returns its address.
func serveFake(t *testing.T, args ...string) (addr string, command *exec.Cmd) {
	t.Setenv("TUTTI_GPU_TOKEN", "the test's own")
	command = exec.Command(os.Args[0], append([]string{"gpu", "serve", "--listen", "127.0.0.1:0"}, args...)...)
	out, err := command.StdoutPipe()
	if err == nil {
		err = command.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { command.Process.Signal(syscall.SIGTERM); command.Wait() })
	line, err := bufio.NewReader(out).ReadString('\n')
	if err != nil {
		t.Fatal(err)
	}
	return strings.Fields(line)[2], command
}

func output(t *testing.T, program string, args ...string) (string, error) {
	out, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput()
	return string(out), err
}

func TestBenchOnAServer(t *testing.T) {
	addr, _ := serveFake(t, "--tls", "--memory", "64M")
	tutti := testenv.Build(t, "cmd/tutti")
	args := strings.Fields("run -n 3 --gpu " + addr + " -- tutti bench all_reduce --memory cuda --batches=1 --batch-time=0 -b 8 -e 8K -f 1024")
	args[6] = tutti
	if out, err := output(t, tutti, args...); err == nil || !strings.Contains(out, "set TUTTI_TLS=1") {
		t.Errorf("without TLS: %v\n%s", err, out)
	}
	t.Setenv("TUTTI_TLS", "1")
	if out, err := output(t, tutti, args...); err != nil || !strings.Contains(out, "3 ranks") || !strings.Contains(out, ": 0 OK") {
		t.Errorf("%v\n%s", err, out)
	}
	if out, err := output(t, tutti, append(args, "-b", "16M", "-e", "16M")...); err == nil || !strings.Contains(out, "its quota") {
		t.Errorf("over the quota: %v\n%s", err, out)
	}
}

func TestAPrivateServer(t *testing.T) {
	t.Setenv("TUTTI_GPU_TOKEN", "the user's own")
	defer func(own driver.Host) { gpuHost = own }(gpuHost)
	gpuHost = &gputest.Host{}
	addr, stop, err := serveLocally(&launch.Job{Ranks: 3})
	if err != nil {
		t.Fatal(err)
	}
	defer stop()
	tutti := testenv.Build(t, "cmd/tutti")
	args := append([]string{"run", "-n", "3", "--gpu", addr, "--", tutti}, strings.Fields("bench all_reduce --memory cuda --batches=1 --batch-time=0 -b 8 -e 8")...)
	if out, err := output(t, tutti, args...); err != nil || !strings.Contains(out, ": 0 OK") || strings.Contains(out, "separate jobs") {
		t.Errorf("%v\n%s", err, out)
	}
	t.Setenv("TUTTI_GPU_TOKEN", "the user's own")
	if _, err := askServer(addr); err == nil || !strings.Contains(err.Error(), "different token") {
		t.Errorf("with the user's token: %v", err)
	}
}

// fakeOnPath puts a tutti whose GPU is a fake on the path, and a python that is a program for that GPU.
func fakeOnPath(t *testing.T) {
	dir := t.TempDir()
	const python = "#!/bin/sh\nexec tutti bench all_reduce --memory cuda --batches=1 --batch-time=0 -b 8 -e 8\n"
	if out, err := output(t, "cp", os.Args[0], dir+"/tutti"); err != nil {
		t.Fatal(out)
	} else if err := os.WriteFile(dir+"/python", []byte(python), 0o777); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	t.Setenv("TUTTI_GPU_TOKEN", "the test's own")
}

func TestAPrivateServerForALauncher(t *testing.T) {
	fakeOnPath(t)
	for script, want := range map[string]string{
		`tutti run --gpu local -- tutti run -n 3 -- python`:                   `(?s)3 ranks.*: 0 OK`,
		`tutti run --gpu local -- sh -c 'exit 7'; echo $?`:                    `^7\n$`,
		`tutti run --gpu local -- sh -c 'kill $PPID; exec sleep 60'; echo $?`: `^143\n$`,
		`! tutti run -n 2 -- tutti run --gpu local -- python`:                 `before the launcher`,
	} {
		if out, err := output(t, "sh", "-c", script); err != nil || !regexp.MustCompile(want).MatchString(out) {
			t.Errorf("%s: %v\n%s", script, err, out)
		}
	}
}

// The guide's first block runs on the GPU's host until the test ends, and the others on another host.
func TestGuideToARemoteGPU(t *testing.T) {
	if !(testenv.Cluster{Hosts: 2}).Enter(t) {
		return
	}
	fakeOnPath(t)
	page, err := os.ReadFile(testenv.Path(t, "docs/guide/remote-gpu.md"))
	if err != nil {
		t.Fatal(err)
	}
	script := "cd " + t.TempDir() + "\n"
	for i, block := range regexp.MustCompile("(?s)```sh\n(.*?)\n```").FindAllSubmatch(page, -1) {
		if commands := strings.ReplaceAll(string(block[1]), "gpuhost", "host1"); i > 0 {
			script += commands + "\n"
		} else {
			script += "on host1 " + commands + " >served 2>&1 &\nuntil grep -qs listening served; do kill -0 $!; sleep 0.05; done\n"
		}
	}
	out, err := output(t, "bash", "-ec", script)
	if err != nil || strings.Count(out, ": 0 OK") != strings.Count(script, "tutti run") || !strings.Contains(out, "GPU 0: fake") {
		t.Errorf("%v\n%s", err, out)
	}
}

// Two hosts use the GPU of a third. Each launcher's ranks are one job there, unless they are told otherwise.
func TestHostsShareAServer(t *testing.T) {
	if testing.Short() {
		t.Skip("launchers are not for a short run")
	}
	testenv.Conda(t, "openmpi")
	if !(testenv.Cluster{Hosts: 3}).Enter(t) {
		return
	}
	const script = `
		on host2 "$0" gpu serve --listen host2 >/run/served 2>&1 &
		until "$1" gpu status host2 >/dev/null 2>&1; do sleep 0.05; done
		bench=("$1" bench all_gather --memory cuda --batches=1 --batch-time=0 -b 1K -e 1K)
		"$1" run --hosts host0,host1 --gpu host2:7070 -- "${bench[@]}"
		"$2/bin/mpirun" --allow-run-as-root --bind-to none --prefix "$2" -H host0,host1 "$1" run --gpu host2:7070 -- "${bench[@]}"
		echo "jobs: $(grep -c 'has begun' /run/served)"
		"$1" run --hosts host0,host1 --gpu host2:7070 -- sh -c 'TUTTI_GPU_JOB=$RANK exec "$@"' sh "${bench[@]}"`
	out, err := output(t, "bash", "-ec", script, os.Args[0], testenv.Build(t, "cmd/tutti"), testenv.Conda(t, "openmpi"))
	together, apart, _ := strings.Cut(out, "jobs: 2\n")
	if err != nil || strings.Count(out, "2 ranks, transport tcp") != 3 || strings.Count(out, ": 0 OK") != 3 ||
		strings.Contains(together, "separate jobs") || strings.Count(apart, "separate jobs") != 1 {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestStatusAndAKilledServer(t *testing.T) {
	addr, serve := serveFake(t, "--jobs", "3", "--memory", "1G")
	tutti := testenv.Build(t, "cmd/tutti")
	config, err := remotegpu.FromEnv(addr)
	if err != nil {
		t.Fatal(err)
	}
	client, err := remotegpu.Dial(config)
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	gpu, _ := client.Device(0)
	if _, err := gpu.Alloc(6 << 20); err != nil {
		t.Fatal(err)
	}
	var status server.Status
	for start := time.Now(); len(status.Jobs) != 1 || status.Jobs[0].Memory == 0; {
		if out, err := output(t, tutti, "gpu", "status", addr, "--json"); json.Unmarshal([]byte(out), &status) != nil || time.Since(start) > time.Minute {
			t.Fatalf("%v\n%s", err, out)
		}
	}
	t.Setenv("TUTTI_GPU", addr)
	want := regexp.MustCompile(`GPU 0: fake\n1 of at most 3 jobs, with 1024.0 MiB for each\n\nJOB .*\n1 +\d+ +tutti.test +\S+ +1 +\w+ +6.0 MiB `)
	if out, err := output(t, tutti, "gpu", "status"); err != nil || !want.MatchString(out) {
		t.Errorf("%v\n%s", err, out)
	}

	serve.Process.Kill()
	for start := time.Now(); client.Err() == nil; time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatal("the worker has outlived its server")
		}
	}
}

func TestRunPutsTheStandInsFirst(t *testing.T) {
	addr, _ := serveFake(t)
	dir := t.TempDir()
	tutti, lib := filepath.Join(dir, "tutti"), filepath.Join(dir, "lib")
	show := []string{"--gpu", addr, "--", "sh", "-c", `echo "<$TUTTI_GPU|$LD_LIBRARY_PATH|$LD_PRELOAD|$LOCAL_WORLD_SIZE>"`}
	t.Setenv("LD_LIBRARY_PATH", "/theirs")
	t.Setenv("LD_PRELOAD", "")
	if out, err := output(t, "cp", testenv.Build(t, "cmd/tutti"), tutti); err != nil {
		t.Fatal(out)
	}
	if out, err := output(t, tutti, append([]string{"run"}, show...)...); err != nil || out != "<"+addr+"|/theirs||>\n" {
		t.Errorf("without libraries: %v\n%s", err, out)
	}

	os.MkdirAll(lib+"/remote", 0o777)
	for _, name := range []string{"libtutti.so", "libnccl.so.2", "remote/libcudart.so.12", "remote/libcudart.so.13"} {
		if err := os.WriteFile(filepath.Join(lib, name), nil, 0o666); err != nil { // the loader passes over them
			t.Fatal(err)
		}
	}
	want := strings.ReplaceAll("<"+addr+"|@/remote:@:/theirs|@/remote/libcudart.so.13:@/remote/libcudart.so.12:@/libnccl.so.2|2>", "@", lib)
	if out, err := output(t, tutti, append([]string{"run", "-n", "2"}, show...)...); err != nil || strings.Count(out, want) != 2 {
		t.Errorf("want %s twice: %v\n%s", want, err, out)
	}
}

func TestGPUCommandsRefuseBadInput(t *testing.T) {
	t.Setenv("TUTTI_GPU_TOKEN", "the test's own")
	for args, want := range map[string]string{
		"gpu serve --jobs 0":                        "at least 1",
		"gpu serve --memory 16":                     "write it like 16G",
		"gpu serve --memory lots":                   "is not a size",
		"gpu serve --listen a,b":                    "write HOST:PORT",
		"gpu serve --listen 127.0.0.1:70000":        "a free port in --listen",
		"gpu status tcp://c":                        "write HOST:PORT",
		"gpu worker":                                "only by tutti gpu serve",
		"run --gpu local --hosts localhost true":    "name no hosts",
		"gpu serve --libraries /no/such":            "--libraries",
		"gpu serve --libraries completion --jobs 0": "neither cuBLAS",
		"run --gpu= true":                           "write HOST:PORT",
	} {
		program := os.Args[0]
		if strings.HasPrefix(args, "run") {
			program = testenv.Build(t, "cmd/tutti")
		}
		if out, err := output(t, program, strings.Fields(args)...); err == nil || !strings.Contains(out, want) {
			t.Errorf("%s: want an error with %q, got %v\n%s", args, want, err, out)
		}
	}
}

func TestAPrivateServerFindsTheCommandsInterpreter(t *testing.T) {
	script := filepath.Join(t.TempDir(), "torchrun")
	for line, want := range map[string]string{"#!/env/bin/python3.12 -u": "/env/bin/python3.12", "#!/usr/bin/env python": "python", "#!/bin/sh": "", "python": ""} {
		if err := os.WriteFile(script, []byte(line+"\n"), 0o777); err != nil {
			t.Fatal(err)
		} else if got := interpreter([]string{script, "train.py"}); got != want {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}

	t.Setenv("TUTTI_GPU_TOKEN", "the user's own")
	defer func(own driver.Host) { gpuHost = own }(gpuHost)
	gpuHost = &gputest.Host{}
	python := filepath.Join(t.TempDir(), "python")
	if err := os.WriteFile(python, []byte("#!/bin/sh\necho /its/site-packages\n"), 0o777); err != nil {
		t.Fatal(err)
	}
	if config, err := localConfig([]string{python, "train.py"}); err != nil || len(config.Libraries) == 0 || config.Libraries[0] != "/its/site-packages" {
		t.Errorf("it looks in %v (%v)", config.Libraries, err)
	}
}
