package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/tutti/tutti/internal/job/status"
)

type statusCommand struct {
	Pid  int  `arg:"" optional:"" help:"Show only the job of which this process is a rank."`
	JSON bool `help:"Print one JSON object for each job."`
}

func (*statusCommand) Help() string {
	return "Run it on any of the job's hosts, as the job's user or root. A straggler is a rank that gives no answer within a second, " +
		"or is in no call while others are ahead or have waited 100 ms for it."
}

func (c *statusCommand) Run() error {
	jobs, silent, err := status.Ask(c.Pid)
	if err != nil {
		return err
	}
	for i, job := range jobs {
		if c.JSON {
			err = json.NewEncoder(os.Stdout).Encode(job)
		} else {
			if i > 0 {
				fmt.Println()
			}
			err = job.Print(os.Stdout)
		}
		if err != nil {
			return err
		}
	}
	for _, pid := range silent {
		fmt.Fprintf(os.Stderr, "tutti: process %d is a rank, but gives no answer; it may be stopped\n", pid)
	}
	switch {
	case len(jobs) > 0:
		return nil
	case len(silent) > 0:
		return exitCode(1)
	case c.Pid != 0:
		return fmt.Errorf("process %d is not a rank of one of your jobs on this host", c.Pid)
	}
	return errors.New("none of your jobs of two or more ranks is running on this host; run tutti status on one of the job's hosts")
}
