package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/kv/safetensors"
	"github.com/tutti/tutti/internal/kv/server"
)

type kvCommand struct {
	Serve  kvServeCommand  `cmd:"" help:"Serve one job's workers, and exit when they have left it."`
	Export kvExportCommand `cmd:"" help:"Write a checkpoint's values as a safetensors file."`
	Import kvImportCommand `cmd:"" help:"Make a checkpoint of safetensors files."`
}

type kvServeCommand struct {
	Listen  string        `default:":29600" placeholder:"[HOST]:PORT" help:"Where workers find this server. Port 0 takes a free one. Default: ${default}."`
	Wait    time.Duration `default:"30m" help:"Give up if no worker has come by then; 0 is never. Default: ${default}." placeholder:"DURATION"`
	Inherit bool          `hidden:"" help:"Listen on the socket at descriptor 3, and serve until killed."`
}

func (kvServeCommand) Help() string {
	return "Name all servers in the workers' TUTTI_SERVERS, and give both one TUTTI_TOKEN. tutti run --servers does all that.\n\n" +
		"Example: tutti kv serve on the hosts a and b, and TUTTI_SERVERS=a:29600,b:29600 for the workers"
}

func (c *kvServeCommand) Run() error {
	config, err := job.FromEnv()
	if err != nil {
		return err
	}
	listener, err := c.listen()
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	if err := server.Serve(ctx, listener, server.Config{Job: config, Wait: c.Wait, Stay: c.Inherit}); ctx.Err() == nil {
		return err
	}
	return nil
}

func (c *kvServeCommand) listen() (net.Listener, error) {
	if c.Inherit {
		socket := os.NewFile(3, "listener")
		defer socket.Close()
		c.Wait = 0
		return net.FileListener(socket)
	}
	listener, err := net.Listen("tcp", c.Listen)
	if err != nil {
		return nil, fmt.Errorf("%w; name a free port in --listen, such as :29600", err)
	}
	fmt.Println("listening at", listener.Addr())
	return listener, nil
}

type kvExportCommand struct {
	From string `arg:"" name:"checkpoint" help:"A checkpoint, or a folder of them for the newest that is whole."`
	To   string `arg:"" name:"file" help:"The file to write."`
}

func (kvExportCommand) Help() string {
	return "A dense key becomes a tensor, which is flat unless it was imported. " +
		"A table becomes a matrix, and its ids the tensor KEY.ids. The optimizers' state is left out.\n\n" +
		"Example: tutti kv export saved model.safetensors"
}

func (c *kvExportCommand) Run() error { return safetensors.Export(c.From, c.To, note) }

func note(text string) { fmt.Fprintln(os.Stderr, "tutti:", text) }

type kvImportCommand struct {
	From  string   `arg:"" name:"file" help:"A safetensors file, an index, or a model's folder."`
	To    string   `arg:"" name:"folder" help:"A folder of checkpoints, which gets this one as its newest."`
	More  []string `arg:"" optional:"" sep:"none" help:"With more paths, the last is that folder, and all before it are read."`
	Table []string `sep:"none" placeholder:"NAME" help:"Make a table of this matrix, with the ids 0, 1, 2 and so on. May be repeated."`
}

func (kvImportCommand) Help() string {
	return "Each tensor becomes a key, and an exported table a table again. The folder gets a newest checkpoint, with those keys " +
		"and all others of the one before. A store that is opened on the folder starts from it.\n\n" +
		"Example: tutti kv import model.safetensors saved --table embedding.weight"
}

func (c *kvImportCommand) Run() error {
	paths := append([]string{c.From, c.To}, c.More...)
	last := len(paths) - 1
	return safetensors.Import(paths[:last], paths[last], c.Table, note)
}
