package main

import (
	"crypto/rand"
	"errors"
	"log/slog"
	"net"
	"os"

	"github.com/tutti/tutti/internal/launch"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

// serveLocally starts a server of this host's GPUs that only a job's ranks can use, and returns its address.
func serveLocally(job *launch.Job) (addr string, stop func(), err error) {
	if job.Ranks == 0 || job.Hosts != nil {
		return "", nil, errors.New("--gpu local is for ranks that tutti run starts on this host; add -n N, and name no hosts")
	}
	if err := errors.Join(os.Setenv("TUTTI_GPU_TOKEN", rand.Text()), applyVariables(job)); err != nil {
		return "", nil, err
	}
	// The workers of earlier attempts may still be ending.
	config, err := (&gpuServeCommand{Jobs: 8}).config()
	if err != nil {
		return "", nil, err
	}
	config.Log = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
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
