package main

import (
	"context"
	"errors"
	"os"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/internal/doctor"
)

type doctorCommand struct{}

func (doctorCommand) Help() string {
	return "Under a launcher, as in tutti run --hosts a,b -- tutti doctor, it also measures each host's links to up to 15 others. " +
		"A link is marked SLOW if it has under half of the best bandwidth, or over five times the best latency and over 200 µs."
}

func (doctorCommand) Run() error {
	ctx := context.Background()
	comm, err := tutti.Join(ctx)
	if err != nil { // what the host lacks may be the reason
		return errors.Join(doctor.Host(os.Stdout), err)
	}
	if comm.Size() == 1 {
		err = doctor.Host(os.Stdout)
	} else {
		err = doctor.Job(ctx, comm, os.Stdout)
	}
	if err != nil {
		return err
	}
	return comm.Close()
}
