package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/launch/agent"
	"github.com/tutti/tutti/internal/remotegpu"
	"github.com/tutti/tutti/internal/remotegpu/libhost"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

type gpuCommand struct {
	Serve  gpuServeCommand  `cmd:"" help:"Lend this host's GPUs to holders of its token, until interrupted."`
	Status gpuStatusCommand `cmd:"" help:"List a server's jobs, and what they use."`
	Worker gpuWorkerCommand `cmd:"" hidden:""`
}

// gpuHost is the GPUs that a server lends.
var gpuHost driver.Host = driver.NVIDIA{}

type gpuServeCommand struct {
	Listen string      `default:"127.0.0.1:7070" placeholder:"[HOST]:PORT" help:"Where clients find this server. Port 0 takes a free one. Default: ${default}."`
	Memory *bench.Size `placeholder:"SIZE" help:"The GPU memory that each job may allocate, such as 16G. Default: no limit."`
	Jobs   int         `default:"8" placeholder:"N" help:"How many jobs may run at a time. Default: ${default}."`
	TLS    bool        `name:"tls" help:"Take only encrypted connections, as TUTTI_TLS=1 does."`

	Libraries []string `type:"existingdir" sep:"none" placeholder:"DIR" help:"A folder or a Python environment with cuBLAS and cuDNN. Default: that of python3, and then the system's."`
}

func (gpuServeCommand) Help() string {
	return "The token is TUTTI_GPU_TOKEN, or else the one in ~/.tutti/token. Whoever holds it runs code on these GPUs."
}

func (c *gpuServeCommand) Run() error {
	config, err := c.config()
	if err != nil {
		return err
	}
	if _, _, err := net.SplitHostPort(c.Listen); err != nil {
		if c.Listen, err = remotegpu.ParseAddr(c.Listen); err != nil {
			return err
		}
	}
	listener, err := net.Listen("tcp", c.Listen)
	if err != nil {
		return fmt.Errorf("%w; name an address of this host and a free port in --listen", err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	s, err := server.Serve(listener, config)
	if err != nil {
		return err
	}
	defer s.Close()
	fmt.Printf("listening at %v with %s\n", listener.Addr(), strings.Join(config.GPUs, ", "))
	<-ctx.Done()
	stop() // a second signal ends a server whose workers are stuck in the driver
	return nil
}

func (c *gpuServeCommand) config() (config server.Config, err error) {
	config = server.Config{MaxJobs: c.Jobs, Log: slog.New(slog.NewTextHandler(os.Stderr, nil))}
	if config.Libraries = c.Libraries; len(c.Libraries) == 0 {
		config.Libraries = pythonEnvironment("python3")
	}
	for _, place := range c.Libraries {
		if !libhost.Holds(place) {
			config.Log.Warn("--libraries names a folder with neither cuBLAS 13 nor cuDNN 9", "folder", place)
		}
	}
	if c.Jobs < 1 {
		return config, fmt.Errorf("--jobs is %d, and must be at least 1", c.Jobs)
	}
	if c.Memory != nil {
		if config.Quota = int(*c.Memory); *c.Memory < bench.MiB {
			return config, fmt.Errorf("--memory is %v, and must be at least 1M; write it like 16G", *c.Memory)
		}
	}
	settings, err := job.FromEnv()
	if err != nil {
		return config, err
	}
	self, errSelf := agent.Self()
	token, errToken := protocol.Token()
	config.Token, config.TLS, config.Worker = token, c.TLS || settings.TLS, []string{self, "gpu", "worker"}
	count, err := gpuHost.Count()
	if err == nil && count == 0 {
		err = errors.New("this host has no GPU to lend")
	}
	for i := 0; i < count && err == nil; i++ {
		var info driver.Info
		info, _, err = gpuHost.Describe(i)
		config.GPUs = append(config.GPUs, info.Name)
	}
	return config, cmp.Or(err, errSelf, errToken)
}

// pythonEnvironment returns the folders in which an interpreter has its packages, if it runs.
func pythonEnvironment(python string) []string {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	// With -I it reads no code from the current folder.
	const script = "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\\n')"
	out, err := exec.CommandContext(ctx, python, "-I", "-c", script).Output()
	if err != nil {
		return nil
	}
	return strings.FieldsFunc(string(out), func(r rune) bool { return r == '\n' })
}

// gpuWorkerCommand is what a server starts for each job.
type gpuWorkerCommand struct{}

func (gpuWorkerCommand) Run() error {
	signal.Ignore(syscall.SIGINT) // a terminal sends it to the server too, which ends the jobs
	return server.Work(gpuHost)
}

type gpuStatusCommand struct {
	Server string `arg:"" optional:"" help:"The server, as HOST:PORT. Default: $$TUTTI_GPU, or else 127.0.0.1:7070."`
	JSON   bool   `help:"Print one JSON object."`
}

func (c *gpuStatusCommand) Run() error {
	if c.Server == "" && !remotegpu.Wanted() {
		c.Server = "127.0.0.1"
	}
	status, err := askServer(c.Server)
	if err != nil {
		return err
	} else if c.JSON {
		return json.NewEncoder(os.Stdout).Encode(status)
	}
	return status.Print(os.Stdout)
}

func askServer(addr string) (status server.Status, err error) {
	config, err := remotegpu.FromEnv(addr)
	if err != nil {
		return status, err
	}
	text, err := remotegpu.Status(config)
	if err != nil {
		return status, err
	}
	err = json.Unmarshal(text, &status)
	return status, err
}
