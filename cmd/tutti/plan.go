package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/plan/explain"
)

type planCommand struct {
	Operation    string     `arg:"" help:"One of barrier, broadcast, all_reduce, reduce, reduce_scatter, all_gather, alltoall, gather and scatter."`
	Ranks        int        `short:"n" default:"2" help:"Ranks, up to 16384."`
	Hosts        int        `default:"1" help:"Hosts, each with consecutive ranks."`
	Bytes        bench.Size `short:"b" default:"1M" help:"Size of the longer buffer, such as 8, 64K or 1M."`
	Type         string     `short:"d" default:"float32" help:"Element type."`
	Op           string     `short:"o" default:"sum" help:"Reduction: sum, prod, min, max or avg."`
	Root         int        `short:"r" default:"0" help:"Root of broadcast, reduce, gather and scatter."`
	Transport    string     `default:"tcp" help:"What joins the hosts: tcp or rdma."`
	InPlace      bool       `help:"The source is the destination."`
	Crowded      bool       `help:"Ranks outnumber cores."`
	Reproducible bool       `help:"Reduce in rank order, as TUTTI_REPRODUCIBLE=1 does."`
	Algorithm    string     `placeholder:"NAME" help:"Force an algorithm, as TUTTI_ALGORITHM does."`
	Rank         []int      `placeholder:"R" help:"Also list the steps of these ranks."`
	Plot         string     `placeholder:"FILE" help:"Also draw the plan into an .svg file."`
	Verify       bool       `help:"Also prove the plan correct and free of deadlocks, for up to 256 ranks."`
}

func (*planCommand) Help() string {
	return "The predicted time comes from the cost model, which makes the choice. The other columns come from simulating every rank's plan, " +
		"with a core for each rank and a port for each host. For a very large plan only one host is simulated, which ~ marks, or none.\n\n" +
		"A rank's steps start in order and then run side by side. One that is marked \"after 1\" waits until steps 0 and 1 are complete."
}

func (p *planCommand) Run() error {
	if p.Plot != "" && !strings.EqualFold(filepath.Ext(p.Plot), ".svg") {
		return fmt.Errorf("--plot %s: a plan is drawn as SVG, so the name must end in .svg", p.Plot)
	}
	call, err := explain.Question{
		Operation: p.Operation, Ranks: p.Ranks, Hosts: p.Hosts, Bytes: int(p.Bytes), Type: p.Type, Op: p.Op,
		Root: p.Root, Network: p.Transport, Algorithm: p.Algorithm,
		InPlace: p.InPlace, Reproducible: p.Reproducible, Oversubscribed: p.Crowded,
	}.Call()
	if err != nil {
		return err
	}
	for _, rank := range p.Rank {
		if err := call.Steps(os.Stdout, rank); err != nil {
			return err
		}
		fmt.Println()
	}
	if p.Verify {
		if err := call.Verify(); err != nil {
			return err
		}
		fmt.Print("Verified: each rank ends with the right elements, and no step races or deadlocks.\n\n")
	}
	if p.Plot != "" {
		picture, err := call.SVG()
		if err != nil {
			return err
		}
		if err := os.WriteFile(p.Plot, picture, 0o666); err != nil {
			return err
		}
	}
	return call.Table(os.Stdout)
}
