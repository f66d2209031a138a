//go:build linux

package main

import (
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tutti/tutti/internal/bench"
)

//go:embed kv_worker.py
var kvWorker string

// The aims of the parameter server.
const (
	mostSmallTrips  = 5 // for a push-and-pull, in plain round trips of its size
	mostLargeTrips  = 2
	leastLargeValue = bench.MiB
	leastRowRate    = 15 // million a second
	mostForPython   = 10 // microseconds, for a small value
	mostForReplicas = 2  // times one server's time
)

var (
	kvGo       = kvPeer("tutti-kv", 1, false)
	kvReplicas = kvPeer("tutti-kv-replicas", 2, false)
	kvPython   = kvPeer("tutti-kv-python", 1, true)

	kvRPC = &peer{name: "rpc", commands: func(r *run, _ int, _ []int, socket string) ([]*exec.Cmd, error) {
		folder, err := os.MkdirTemp(r.dir, "rpc")
		if err != nil {
			return nil, err
		}
		worker, err := r.kvInPython("rpc-worker", socket, folder)
		server, _ := r.kvInPython("rpc-server", socket, folder)
		return []*exec.Cmd{worker, server}, err
	}}
)

func (r *run) kvInPython(arguments ...string) (*exec.Cmd, error) {
	if r.PyTorch == "" {
		return nil, errors.New("say where it is installed with --pytorch, or use make compare")
	}
	cmd := command([]string{filepath.Join(r.PyTorch, "bin", "python"), "-Pc", kvWorker}, arguments)
	cmd.Env = append(os.Environ(), "GLOO_SOCKET_IFNAME=lo", "TP_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1")
	return cmd, nil
}

// kvPeer returns one worker and its servers, each of which has all shards. None is pinned.
func kvPeer(name string, servers int, python bool) *peer {
	return &peer{name: name, commands: func(r *run, _ int, _ []int, socket string) (cmds []*exec.Cmd, err error) {
		worker := command([]string{r.self, "kv-worker", socket})
		if python {
			worker, err = r.kvInPython("tutti", socket, "")
		}
		if err != nil {
			return nil, err
		} else if r.Tutti == "" {
			return nil, errors.New("say where it is built with --tutti, or use make compare")
		}
		var addrs []string
		for len(addrs) < servers {
			port, err := freePort()
			if err != nil {
				return nil, err
			} else if addr := loopback(port); !slices.Contains(addrs, addr) {
				addrs = append(addrs, addr)
				cmds = append(cmds, exec.Command(filepath.Join(r.Tutti, "tutti"), "kv", "serve", "--listen", addr, "--wait", patience.String()))
			}
		}
		cmds = append(cmds, worker)
		shared := []string{"TUTTI_TOKEN=" + rand.Text(), "TUTTI_SERVERS=" + strings.Join(addrs, ","), "TUTTI_REPLICAS=" + strconv.Itoa(servers)}
		for _, cmd := range cmds {
			cmd.Env = append(cmd.Environ(), shared...)
		}
		return cmds, nil
	}}
}

// kv sets the parameter server against one on torch.distributed.rpc, and against a plain round trip.
func (r *run) kv() error {
	var orders, trips []order
	for _, size := range r.sizesOr(4*bench.KiB, 16*bench.MiB) {
		if selected(r.Ops, "push_pull") {
			orders, trips = append(orders, order{operation: "push_pull", size: size}), append(trips, order{operation: "pingpong", size: size})
		}
	}
	for _, operation := range []string{"push_rows", "pull_rows"} {
		if selected(r.Ops, operation) {
			orders = append(orders, order{operation: operation, size: 4 * kvWidth * kvBatch})
		}
	}
	floors, err := r.measure([]*peer{tuttiGo}, 2, r.cpusFor(2, 0), trips)
	if err != nil {
		return err
	}
	results, err := r.measure([]*peer{kvGo, kvReplicas, kvBare, kvPython}, 1, r.CPUs, orders)
	if err != nil || len(results) == 0 || results[0].times[kvGo] == nil {
		return err
	}
	// RPC's threads poll even while it has no orders, so it cannot take turns with the others.
	rivals, err := r.measure([]*peer{kvRPC}, 1, r.CPUs, orders)
	if err != nil {
		return err
	}
	for i, res := range rivals {
		maps.Copy(results[i].times, res.times)
	}
	rows := [][]string{{"call", "size", "round trip", "Go", "replicated", "its bare loop", "Python", "RPC", "Go / trip", "M rows/s", "replicated / Go", "Python adds", "RPC / Python"}}
	for i, res := range results {
		var trip []float64
		var inTrips, rate, replicas, added, rival string
		ours, small := bench.Median(res.times[kvGo]), res.order.size < leastLargeValue
		if i >= len(floors) {
			rate = r.judge(fmt.Sprintf("%.1f", kvBatch/ours), kvBatch/ours >= leastRowRate)
		} else if floors[i].times[tuttiGo] != nil {
			trip = floors[i].times[tuttiGo]
			x := ours / bench.Median(trip)
			inTrips = r.judge(fmt.Sprintf("%.2f", x), x <= mostLargeTrips || small && x <= mostSmallTrips)
		}
		if times := res.times[kvReplicas]; times != nil {
			replicas = r.judge(fmt.Sprintf("%.2f", bench.Median(times)/ours), bench.Median(times) <= mostForReplicas*ours)
		}
		if times := res.times[kvPython]; times != nil {
			if more := bench.Median(times) - ours; small && trip != nil {
				added = r.judge(fmt.Sprintf("%.1f", more), more <= mostForPython)
			}
			if theirs := res.times[kvRPC]; theirs != nil {
				rival = fmt.Sprintf("%.1f", bench.Median(theirs)/bench.Median(times))
			}
		}
		rows = append(rows, []string{
			res.order.operation, res.order.size.String(), median(trip), median(res.times[kvGo]), median(res.times[kvReplicas]),
			median(res.times[kvBare]), median(res.times[kvPython]), median(res.times[kvRPC]), inTrips, rate, replicas, added, rival,
		})
	}
	r.printTable("The parameter server (1 worker, SGD)", rows)
	return nil
}
