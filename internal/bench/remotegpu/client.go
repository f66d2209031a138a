package main

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/tutti/tutti"
	"github.com/tutti/tutti/cuda"
	"github.com/tutti/tutti/internal/bench"
	"github.com/tutti/tutti/internal/remotegpu"
)

//go:generate ../../../scripts/ptx kernels.cu
//go:embed kernels.ptx
var kernels []byte

// A client is one rank of a role. It uses only the public packages, so it is the same on a local GPU and a remote one.
type client struct {
	options
	*tutti.Comm
	ctx    context.Context
	stream *cuda.Stream
	spin   *cuda.Kernel
	count  tutti.Buffer // of the kernels that have run
	spun   uint64       // and of those launched
	out    *json.Encoder
}

var roles = map[string]func(*client) (figures, error){
	"large":  func(c *client) (figures, error) { return c.allReduce(c.Bytes/4, 50, c.Repeats) },
	"small":  func(c *client) (figures, error) { return c.allReduce(2, 1, c.Trips) },
	"copies": (*client).copies, "loop": (*client).loop, "bystander": (*client).standBy, "fault": (*client).fault,
}

func play(role string, o options, out io.Writer) (err error) {
	c := &client{options: o, ctx: context.Background(), out: json.NewEncoder(out)}
	var result figures
	if role == "trips" {
		result, err = roundTrips(o)
	} else if err = c.open(); err == nil {
		result, err = roles[role](c)
		err = errors.Join(err, c.Close())
	}
	if err != nil {
		return err
	}
	if maps, _ := os.ReadFile("/proc/self/maps"); remotegpu.Wanted() && bytes.Contains(maps, []byte("libcuda")) {
		return errors.New("a client of the server has loaded the driver")
	}
	return c.out.Encode(result)
}

func (c *client) open() (err error) {
	if c.Comm, err = tutti.Join(c.ctx); err != nil {
		return err
	}
	device, err := cuda.Open(0)
	if err != nil {
		return err
	}
	module, err := device.Load(kernels)
	if err != nil {
		return err
	}
	if c.spin, err = module.Kernel("spin"); err != nil {
		return err
	}
	if c.stream, err = device.NewStream(); err != nil {
		return err
	}
	c.count, err = cuda.Alloc[uint64](c.stream, 1)
	return err
}

// allReduce times batches of calls, each up to the end of the wait for its stream.
func (c *client) allReduce(n, calls, batches int) (figures, error) {
	dst, errDst := cuda.Alloc[float32](c.stream, n)
	src, errSrc := cuda.Alloc[float32](c.stream, n)
	host := make([]float32, n)
	for i := range host {
		host[i] = float32(i%1000 + c.Rank())
	}
	if err := errors.Join(errDst, errSrc, cuda.Copy(c.ctx, src, tutti.Of(host)), c.Barrier(c.ctx)); err != nil {
		return nil, err
	}
	us, err := median(batches, func() error {
		for range calls {
			if err := c.AllReduce(c.ctx, dst, src, tutti.Sum); err != nil {
				return err
			}
		}
		return c.stream.Sync(c.ctx)
	})
	if err := errors.Join(err, c.Barrier(c.ctx), cuda.Copy(c.ctx, tutti.Of(host), dst)); err != nil {
		return nil, err
	}
	for i, got := range host {
		if want := float32(c.Size()*(i%1000) + c.Size()*(c.Size()-1)/2); got != want {
			return nil, fmt.Errorf("element %d of the sum is %v, want %v", i, got, want)
		}
	}
	return figures{"us": us / float64(calls)}, nil
}

// copies lets the copies and their baselines take turns, so that a machine whose speed drifts treats them alike.
func (c *client) copies() (figures, error) {
	conn, err := dial(c.Peer)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	there, err := cuda.Alloc[uint8](c.stream, c.Bytes)
	if err != nil {
		return nil, err
	}
	sent, back := make([]byte, c.Bytes), make([]byte, c.Bytes)
	rand.NewChaCha8([32]byte{}).Read(sent)
	rates := map[string][]float64{}
	for range c.Repeats {
		for _, way := range []struct {
			name string
			copy func() error
		}{
			{"tcp to", func() error { return exchange(conn, sent, back[:1], false) }},
			{"to", func() error { return cuda.Copy(c.ctx, there, tutti.Of(sent)) }},
			{"tcp from", func() error { return exchange(conn, nil, back, false) }},
			{"from", func() error { return cuda.Copy(c.ctx, tutti.Of(back), there) }},
		} {
			us, err := median(1, way.copy)
			if err != nil {
				return nil, err
			}
			rates[way.name] = append(rates[way.name], float64(c.Bytes)/us/1e3)
		}
		if !slices.Equal(sent, back) {
			return nil, errors.New("what came back from the GPU is not what was sent")
		}
	}
	result := figures{}
	for name, all := range rates {
		result[name] = bench.Median(all)
	}
	return result, nil
}

// spinFor launches kernels of 100 µs, and waits after every hundred.
func (c *client) spinFor(kernels int) (err error) {
	for i := 1; i <= kernels && err == nil; i++ {
		c.spun++
		if err = c.stream.Launch(c.spin, cuda.Grid{Blocks: 1, Threads: 1}, c.count, uint64(100_000)); err == nil && (i%100 == 0 || i == kernels) {
			err = c.stream.Sync(c.ctx)
		}
	}
	return err
}

func (c *client) checkCount() error {
	got := []uint64{0}
	if err := cuda.Copy(c.ctx, tutti.Of(got), c.count); err != nil || got[0] == c.spun {
		return err
	}
	return fmt.Errorf("%d of %d kernels have run", got[0], c.spun)
}

func (c *client) loop() (figures, error) {
	us, err := median(c.Repeats, func() error { return c.spinFor(c.Kernels) })
	return figures{"ms": us / 1000}, errors.Join(err, c.checkCount())
}

// standBy says that it has begun, and runs kernels until a round after its input has ended.
func (c *client) standBy() (figures, error) {
	var ended atomic.Bool
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		ended.Store(true)
	}()
	err := errors.Join(c.spinFor(1), c.out.Encode(figures{}))
	for last := false; !last && err == nil; {
		last = ended.Load()
		err = errors.Join(c.spinFor(100), c.checkCount())
	}
	return figures{"kernels": float64(c.spun)}, err
}

func (c *client) fault() (figures, error) {
	const stray = uint64(0x1000)
	err := errors.Join(c.stream.Launch(c.spin, cuda.Grid{Blocks: 1, Threads: 1}, stray, uint64(0)), c.stream.Sync(c.ctx))
	if err == nil || !strings.Contains(err.Error(), "illegal memory access") {
		return nil, fmt.Errorf("a kernel with a stray pointer gave the error %v", err)
	}
	return figures{}, nil
}
