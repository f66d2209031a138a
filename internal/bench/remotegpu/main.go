// Command remotegpu times a GPU through a server on loopback, beside the same GPU used directly and beside plain TCP.
// It starts itself as the server's workers and as each client. docs/internals/benchmarks.md has the method.
package main

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"text/tabwriter"
	"time"

	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

// options are the same for all processes.
type options struct {
	Bytes   int // of a large all-reduce and of a copy
	Kernels int
	Trips   int // of small all-reduces and of network round trips
	Repeats int
	Peer    string // the address of the plain TCP peer
}

func main() {
	if err := execute(driver.NVIDIA{}, os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "remotegpu:", err)
		os.Exit(1)
	}
}

func execute(host driver.Host, args []string, out io.Writer) error {
	o, size := options{}, 256*bench.MiB
	flags := flag.NewFlagSet("remotegpu", flag.ExitOnError)
	flags.Func("bytes", "the size of a large all-reduce and of a copy (default 256M)", func(s string) error { return size.UnmarshalText([]byte(s)) })
	flags.IntVar(&o.Kernels, "kernels", 1000, "kernels of 100 µs in the loop")
	flags.IntVar(&o.Trips, "trips", 2000, "small all-reduces, and round trips")
	flags.IntVar(&o.Repeats, "repeats", 9, "each other figure is the median of so many")
	only := flags.String("only", "", "one of all_reduce, latency, copies, loop and isolation")
	role := flags.String("role", "", "internal")
	given := flags.String("options", "", "internal")
	_ = flags.Parse(args) // it exits on an error
	switch o.Bytes = int(size); {
	case *role == "worker":
		return server.Work(host)
	case *role != "":
		if err := json.Unmarshal([]byte(*given), &o); err != nil {
			return err
		}
		return play(*role, o, out)
	case o.Bytes < 4 || min(o.Kernels, o.Trips, o.Repeats) < 1:
		return errors.New("-bytes must be at least 4, and the other numbers at least 1")
	}
	return compare(host, o, *only, out)
}

// A stage is what the clients run against.
type stage struct {
	options
	self   string
	token  string
	server string
	table  *tabwriter.Writer
}

func compare(host driver.Host, o options, only string, out io.Writer) (err error) {
	s := &stage{options: o, token: rand.Text(), table: tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	if s.self, err = os.Executable(); err != nil {
		return err
	}
	info, _, err := host.Describe(0)
	if err != nil {
		return err
	}
	peer, err := listen(answerPlainly)
	if err != nil {
		return err
	}
	defer peer.Close()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	s.server, s.Peer = listener.Addr().String(), peer.Addr().String()
	running, err := server.Serve(listener, server.Config{Token: s.token, MaxJobs: 8, Worker: []string{s.self, "-role", "worker"}, Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		return err
	}
	defer running.Close()

	fmt.Fprintf(s.table, "%s\tremote\tbaseline\t\tratio\ttarget\t\n", info.Name)
	defer s.table.Flush()
	known := false
	for _, part := range []struct {
		name string
		run  func() error
	}{{"all_reduce", s.allReduce}, {"latency", s.latency}, {"copies", s.copies}, {"loop", s.loop}, {"isolation", s.isolation}} {
		if only == "" || only == part.name {
			known, err = true, errors.Join(err, part.run())
		}
	}
	if !known {
		return fmt.Errorf("there is no part %q; see -help", only)
	}
	return err
}

// row prints a figure. A target from 1 up is the most that the ratio may be, and any other the least; 0 is none.
func (s *stage) row(what, unit string, remote, baseline float64, against string, target float64) {
	ratio, goal, outcome := remote/baseline, "", ""
	if target != 0 {
		goal, outcome = fmt.Sprintf("%.2f", target), "missed"
		if target >= 1 && ratio <= target || target < 1 && ratio >= target {
			outcome = "met"
		}
	}
	fmt.Fprintf(s.table, "%s\t%.2f %s\t%.2f %[3]s\t%[5]s\t%.3f\t%s\t%s\n", what, remote, unit, baseline, against, ratio, goal, outcome)
}

func (s *stage) allReduce() error {
	for _, ranks := range []int{2, 4} {
		local, errLocal := s.run("large", ranks, "")
		remote, errRemote := s.run("large", ranks, s.server)
		if err := errors.Join(errLocal, errRemote); err != nil {
			return err
		}
		s.row(fmt.Sprintf("all-reduce of %v, %d ranks", bench.Size(s.Bytes), ranks), "µs", remote["us"], local["us"], "local processes", 1.1)
	}
	return nil
}

func (s *stage) latency() error {
	trip, err := s.run("trips", 1, "")
	if err != nil {
		return err
	}
	for _, ranks := range []int{2, 4} {
		local, errLocal := s.run("small", ranks, "")
		remote, errRemote := s.run("small", ranks, s.server)
		if err := errors.Join(errLocal, errRemote); err != nil {
			return err
		}
		what := fmt.Sprintf("all-reduce of 8 B, waited for, %d ranks", ranks)
		for _, kind := range []string{"sleeping", "polling"} {
			s.row(what, "µs", remote["us"], 2*trip[kind]+30, fmt.Sprintf("30 µs and two %s round trips of %.1f µs", kind, trip[kind]), 1)
		}
		s.row(what, "µs", remote["us"], local["us"], "local processes", 0)
	}
	return nil
}

func (s *stage) copies() error {
	rate, err := s.run("copies", 1, s.server)
	if err != nil {
		return err
	}
	for _, way := range []string{"to", "from"} {
		s.row(fmt.Sprintf("copy of %v %s the GPU", bench.Size(s.Bytes), way), "GB/s", rate[way], rate["tcp "+way], "the same memory through one TCP stream", 0.85)
	}
	return nil
}

func (s *stage) loop() error {
	local, err := s.run("loop", 1, "")
	if err != nil {
		return err
	}
	what := fmt.Sprintf("%d kernels of 100 µs", s.Kernels)
	remote, err := s.run("loop", 1, s.server)
	if err != nil {
		return err
	}
	s.row(what, "ms", remote["ms"], local["ms"], "a local GPU", 1.05)

	far := *s
	for _, addr := range []*string{&far.server, &far.Peer} {
		relay, err := listen(delayTo(*addr, time.Millisecond/2))
		if err != nil {
			return err
		}
		defer relay.Close()
		*addr = relay.Addr().String()
	}
	far.Trips = min(s.Trips, 100)
	trip, errTrip := far.run("trips", 1, "")
	remote, errRemote := far.run("loop", 1, far.server)
	if err := errors.Join(errTrip, errRemote); err != nil {
		return err
	}
	s.row(fmt.Sprintf("%s, round trips of %.2f ms", what, trip["polling"]/1000), "ms", remote["ms"], local["ms"], "a local GPU", 1.15)
	return nil
}

// isolation has one job fault in the middle of another's work.
func (s *stage) isolation() error {
	bystander, err := s.start("bystander", 1, s.server)
	if err != nil {
		return err
	}
	var begun figures
	errBegun := bystander.results.Decode(&begun)
	_, errFault := s.run("fault", 1, s.server)
	rounds, err := bystander.finish()
	if err := errors.Join(errBegun, errFault, err); err != nil {
		return err
	}
	fmt.Fprintf(s.table, "beside a job's illegal access\t%.0f kernels right\t\t\t\t\tmet\n", rounds["kernels"])
	return nil
}
