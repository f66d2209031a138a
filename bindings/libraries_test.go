//go:build linux && !tutti_static

package bindings

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/remotegpu/remotetest"
	"github.com/tutti/tutti/internal/remotegpu/server"
	"github.com/tutti/tutti/internal/testenv"
)

// serveLibraries starts a server that finds the fake libraries where a Python environment has NVIDIA's.
func serveLibraries(t *testing.T) *remotetest.Server {
	environment := t.TempDir()
	folder := environment + "/lib/python3.12/site-packages/nvidia/cu13/lib"
	run(t, nil, "mkdir", "-p", folder)
	fake := compile(t, "testdata/libraries/fake.c", append(testenv.NVIDIAHeaders(t), "-shared", "-fPIC")...)
	for _, name := range []string{"libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9"} {
		if err := os.Symlink(fake, filepath.Join(folder, name)); err != nil {
			t.Fatal(err)
		}
	}
	return remotetest.Serve(t, server.Config{Libraries: []string{environment}})
}

func TestLibraries(t *testing.T) {
	program := compile(t, "testdata/libraries/program.c", append(testenv.NVIDIAHeaders(t), "-L"+libraries(t)+"/remote",
		"-l:libcudart.so.13", "-l:libcuda.so.1", "-l:libcublas.so.13", "-l:libcublasLt.so.13", "-l:libcudnn.so.9")...)
	env, meet := holdAnswers(t, serveLibraries(t))
	_, out := play(t, env, program, "", meet)
	expectMentions(t, out, "is not GPU memory", "neither GPU memory nor the host's", "too old to have cublasSdot_v2", "does not support cublasSaxpy_v2")

	broken := t.TempDir()
	run(t, nil, "touch", broken+"/libcublasLt.so.13")
	failure, err := command(t, remoteEnv(t, remotetest.Serve(t, server.Config{Libraries: []string{broken}}).Env()...), program).CombinedOutput()
	if err == nil {
		t.Error("the program has run without cuBLASLt")
	}
	expectMentions(t, string(failure), "cannot load cuBLASLt 13", "nvidia-cublas", "--libraries", "looked in "+broken)
}

func TestPyTorchOnRemoteGPU(t *testing.T) {
	tutti := libraries(t) + "/../tutti"
	for _, tools := range []string{"torch-oldest", "torch-newest"} {
		t.Run(tools, func(t *testing.T) {
			lender := serveLibraries(t)
			python := filepath.Join(t.TempDir(), "python")
			script := fmt.Sprintf("#!/bin/sh\nexec '%s' run --gpu $TUTTI_GPU -- '%s/bin/python' $1\n", tutti, testenv.Conda(t, tools))
			if err := os.WriteFile(python, []byte(script), 0o777); err != nil {
				t.Fatal(err)
			}
			_, messages := play(t, append(lender.Env(), "CUDA_VISIBLE_DEVICES="), python, "testdata/libraries/pytorch.py", func(string) { lender.Close() })
			expectMentions(t, messages, "does not support cuFFT", "lost the GPU server")
		})
	}
}

// A function that is bound lazily and does not exist ends the process when it is called.
func TestPyTorchFindsItsSymbols(t *testing.T) {
	own := map[string]string{}
	standIns, _ := filepath.Glob(libraries(t) + "/remote/*")
	for _, path := range standIns {
		for name, version := range exports(t, path) {
			own[name+"@"+version] = path
		}
	}
	ours := regexp.MustCompile(`^(cublas|cudnn|cuda|nvml|cu)[A-Z]`)
	for _, tools := range []string{"torch-oldest", "torch-newest"} {
		site := testenv.SitePackages(t, tools)
		files, _ := filepath.Glob(site + "/torch/lib/*.so")
		checked := 0
		for _, path := range append(files, site+"/nvidia/cu13/lib/libcusolver.so.12") {
			file, err := elf.Open(path)
			if err != nil {
				t.Fatal(err)
			}
			symbols, _ := file.ImportedSymbols()
			file.Close()
			for _, s := range symbols {
				if ours.MatchString(s.Name) && !strings.HasPrefix(s.Name, "cuFile") {
					if checked++; own[s.Name+"@"+s.Version] == "" {
						t.Errorf("%s: %s imports %s@%s", tools, filepath.Base(path), s.Name, s.Version)
					}
				}
			}
		}
		// These it looks up by name, and insists on.
		header, err := os.ReadFile(site + "/torch/include/c10/cuda/driver_api.h")
		if err != nil {
			t.Fatal(err)
		}
		for _, found := range regexp.MustCompile(`_\(((?:cu|nvml)\w+)`).FindAllStringSubmatch(string(header), -1) {
			if own[found[1]+"@"] == "" && own[found[1]+"_v2@"] == "" {
				t.Errorf("%s looks up %s", tools, found[1])
			}
		}
		if checked < 300 {
			t.Errorf("%s imports only %d functions; is it a build for CUDA?", tools, checked)
		}
	}
}
