package main

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
)

// figures are what a job's rank 0 prints.
type figures map[string]float64

// A job is the processes of one role.
type job struct {
	name    string
	ranks   []*exec.Cmd
	input   io.Closer // of rank 0
	results *json.Decoder
}

// start starts a job on the server at an address or, if that is empty, on this host's first GPU.
func (s *stage) start(role string, ranks int, server string) (*job, error) {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	free.Close()
	env := append(os.Environ(), "TUTTI_ADDR="+free.Addr().String(), "TUTTI_TOKEN="+rand.Text(), "WORLD_SIZE="+strconv.Itoa(ranks), "TUTTI_GPU="+server)
	if server != "" { // the ranks act as hosts of their own, without a GPU
		env = append(env, "TUTTI_GPU_TOKEN="+s.token, "CUDA_VISIBLE_DEVICES=", "TUTTI_TRANSPORT=tcp")
	}
	given, _ := json.Marshal(s.options)
	j := &job{name: role}
	for rank := range ranks {
		c := exec.Command(s.self, "-role", role, "-options", string(given))
		c.Env, c.Stderr = append(slices.Clip(env), "RANK="+strconv.Itoa(rank)), os.Stderr
		if rank == 0 {
			out, errOut := c.StdoutPipe()
			j.input, err = c.StdinPipe()
			j.results, err = json.NewDecoder(out), errors.Join(err, errOut)
		}
		if err == nil {
			err = c.Start()
		}
		if err != nil {
			for _, c := range j.ranks {
				err = errors.Join(err, c.Process.Kill(), c.Wait())
			}
			return nil, err
		}
		j.ranks = append(j.ranks, c)
	}
	return j, nil
}

// finish tells a job that waits for it to end, and returns its figures.
func (j *job) finish() (result figures, err error) {
	j.input.Close()
	err = j.results.Decode(&result)
	for _, c := range j.ranks {
		if failure := c.Wait(); failure != nil {
			err = failure
		}
	}
	if err != nil {
		return nil, fmt.Errorf("the job %q: %w", j.name, err)
	}
	return result, nil
}

func (s *stage) run(role string, ranks int, server string) (figures, error) {
	j, err := s.start(role, ranks, server)
	if err != nil {
		return nil, err
	}
	return j.finish()
}
