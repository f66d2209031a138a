package main

import (
	"bufio"
	"crypto/rand"
	"errors"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/tutti/tutti/internal/job/launcher"
	"github.com/tutti/tutti/internal/launch"
	"github.com/tutti/tutti/internal/launch/agent"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

// serveLocally starts a server of this host's GPUs that only a job's ranks can use, and returns its address.
func serveLocally(job *launch.Job) (addr string, stop func(), err error) {
	if job.Hosts != nil {
		return "", nil, errors.New("--gpu local is for the ranks of this host; name no hosts, or start tutti gpu serve")
	} else if place, _ := launcher.Detect(); job.Ranks == 0 && place.Size > 1 {
		return "", nil, errors.New("with --gpu local, each of this launcher's ranks would start a server; put tutti run --gpu local before the launcher")
	}
	if err := errors.Join(os.Setenv("TUTTI_GPU_TOKEN", rand.Text()), applyVariables(job)); err != nil {
		return "", nil, err
	}
	config, err := localConfig(job.Command)
	if err != nil {
		return "", nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", nil, err
	}
	s, err := server.Serve(listener, config)
	if err != nil {
		return "", nil, err
	}
	return listener.Addr().String(), s.Close, nil
}

// localConfig looks for NVIDIA's libraries first where the command's own Python has them.
func localConfig(command []string) (server.Config, error) {
	// The workers of earlier attempts may still be ending.
	config, err := (&gpuServeCommand{Jobs: 8}).config()
	if python := interpreter(command); python != "" {
		own := pythonEnvironment(python)
		config.Libraries = append(own, slices.DeleteFunc(config.Libraries, func(place string) bool { return slices.Contains(own, place) })...)
	}
	config.Log = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	return config, err
}

var (
	pythonName = regexp.MustCompile(`(^|/)python[\d.]*t?$`)
	shebang    = regexp.MustCompile(`^#!\s*(?:\S*/env\s+)?(\S+)`)
)

// interpreter returns the Python that a command names, or that its script does, as torchrun's. It may be "".
func interpreter(command []string) string {
	if len(command) == 0 {
		return ""
	} else if pythonName.MatchString(command[0]) {
		return command[0]
	}
	path, _ := exec.LookPath(command[0])
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer file.Close()
	line, _, _ := bufio.NewReader(file).ReadLine()
	if found := shebang.FindSubmatch(line); found != nil && pythonName.Match(found[1]) {
		return string(found[1])
	}
	return ""
}

// runBeside runs a program that would have taken the place of this process, if that were not its server.
func runBeside(addr string, program []string) error {
	self, err := agent.Self()
	if err != nil {
		return err
	}
	child := exec.Command(self, append([]string{"run", "--gpu", addr, "--"}, program...)...)
	child.Stdin, child.Stdout, child.Stderr = os.Stdin, os.Stdout, os.Stderr
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGUSR1, syscall.SIGUSR2)
	if err := child.Start(); err != nil {
		return err
	}
	go func() {
		for s := range signals {
			// A terminal has sent its interrupt to the program too.
			if group, _ := unix.IoctlGetInt(0, unix.TIOCGPGRP); s != syscall.SIGINT || group != syscall.Getpgrp() {
				_ = child.Process.Signal(s) // it may have ended
			}
		}
	}()
	if err := child.Wait(); !errors.As(err, new(*exec.ExitError)) {
		return err
	} else if status := child.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return exitCode(128 + int(status.Signal()))
	}
	return exitCode(child.ProcessState.ExitCode())
}
