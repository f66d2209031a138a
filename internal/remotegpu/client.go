// Package remotegpu uses the GPUs of another host, which runs the server of package server.
//
// A [Device] is a driver.Driver, with what else a CUDA runtime needs. Round trips are what a remote GPU costs, so a call
// that needs no answer only joins a batch, which a goroutine sends; what the client can know, it knows without asking.
// Such a call is checked here as far as possible. If the server still refuses it, the next call that waits for a
// stream or an event reports that, once. A fault of the GPU or the loss of the server is the error of every later call.
package remotegpu

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tutti/tutti/internal/remotegpu/mirror"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// An Error has CUDA's number for a failure. Every error of a Device is one.
type Error = protocol.Error

// A Client is one process's connection to its job's worker. Any goroutine may use it.
type Client struct {
	config  Config
	conn    *protocol.Conn
	welcome *call
	worker  [16]byte
	gpus    int           // of the server
	devices []*Device     // the ordinal of each, modulo gpus, is that of its GPU
	ended   chan struct{} // the receiver has returned
	fatal   atomic.Pointer[error]
	loading sync.Mutex
	output  output
	mirrors *mirror.Set

	// mu is never held while the network is waited for, since the receiver needs it.
	mu          sync.Mutex
	lastID      protocol.ID // also of tags
	calls       map[uint64]*call
	unconfirmed int   // bytes of the large uploads that may wait in the server
	refused     error // of a call that nobody waited for
	memory      protocol.Map
	freeing     map[chan struct{}]bool // each is closed once its memory's Free is in the batch
	pinned      []*pinned
	streams     map[protocol.ID]*stream
	events      map[protocol.ID]*event
	modules     map[protocol.ID]*Device
	functions   map[protocol.ID]*function
	groups      map[protocol.ID]*Group
}

// A call waits for its answer.
type call struct {
	receive func(payload int) error // reads the payload of a Data
	then    func(error)             // run by the receiver, before done is closed
	values  []uint64
	err     error
	done    chan struct{}
}

func (k *call) finished() bool {
	select {
	case <-k.done:
		return true
	default:
		return false
	}
}

// pollTime is how long a wait polls before it sleeps. NVIDIA's driver polls for ever.
const pollTime = 20 * time.Millisecond

func newClient(config Config, conn *protocol.Conn) *Client {
	c := &Client{
		config: config, conn: conn, ended: make(chan struct{}), lastID: lastDefaultStream,
		calls: map[uint64]*call{}, streams: map[protocol.ID]*stream{}, events: map[protocol.ID]*event{},
		modules: map[protocol.ID]*Device{}, functions: map[protocol.ID]*function{}, groups: map[protocol.ID]*Group{},
		freeing: map[chan struct{}]bool{}, mirrors: mirror.NewSet(conn),
	}
	c.welcome = &call{done: make(chan struct{})}
	c.calls[protocol.WelcomeTag] = c.welcome
	go c.receive()
	go c.heartbeat()
	return c
}

// Device returns a GPU of the server.
func (c *Client) Device(ordinal int) (*Device, error) {
	if ordinal < 0 || ordinal >= len(c.devices) {
		return nil, protocol.Errorf(protocol.InvalidDevice, "there is no GPU %d; the server at %s has %d, counted from 0", ordinal, c.config.Addr, len(c.devices))
	}
	return c.devices[ordinal], nil
}

// Err returns the fault or the loss after which nothing more runs, or nil.
func (c *Client) Err() error {
	if err := c.fatal.Load(); err != nil {
		return *err
	}
	return nil
}

func (c *Client) fail(err error) { c.fatal.CompareAndSwap(nil, &err) }

// Close hangs up. The server drops the work that is queued, and frees all that c holds.
func (c *Client) Close() {
	c.fail(protocol.Errorf(protocol.Unavailable, "the connection to the GPU server is closed"))
	c.conn.Close()
	<-c.ended
}

// newID needs the lock, as do all methods that add to the batch.
func (c *Client) newID() protocol.ID {
	c.lastID++
	return c.lastID
}

// post adds a call that wants an answer to the batch. The client must not have been lost.
func (c *Client) post(m protocol.Message) *call {
	k, tag := &call{done: make(chan struct{})}, c.newID()
	c.calls[tag] = k
	c.conn.Add(tag, m, nil)
	return k
}

// locked runs fn under the lock, unless the client has failed.
func (c *Client) locked(fn func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.Err(); err != nil {
		return err
	}
	return fn()
}

// batched is locked for a function that adds to the batch.
func (c *Client) batched(fn func() error) error {
	defer c.conn.Pace()
	return c.locked(fn)
}

// ask makes a call, and returns the values of its answer, of which there are at least want.
func (c *Client) ask(m protocol.Message, want int) ([]uint64, error) {
	var k *call
	err := c.locked(func() error { k = c.post(m); return nil })
	if err == nil {
		err = c.wait(k)
	}
	if err == nil && len(k.values) < want {
		err = protocol.Errorf(protocol.Unavailable, "the GPU server's answer to %T is cut short", m)
	}
	if err != nil {
		return make([]uint64, want), err
	}
	return k.values, nil
}

// wait sends the batch, and waits for a call's answer.
func (c *Client) wait(k *call) error {
	c.conn.Expect(pollTime)
	c.conn.Flush()
	protocol.Poll(pollTime, k.finished)
	<-k.done
	return k.err
}

// report returns what a call that has waited for the GPU has to tell.
func (c *Client) report() error {
	c.output.print()
	return c.locked(func() (err error) {
		err, c.refused = c.refused, nil
		return err
	})
}

func (c *Client) heartbeat() {
	tick := time.NewTicker(protocol.HeartbeatPeriod(c.config.Timeout))
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
			c.conn.Add(0, &protocol.Heartbeat{}, nil)
			c.conn.Nudge()
		case <-c.conn.Closed():
			return
		}
	}
}

// receive handles all that the worker sends. It never waits for anything else, so the worker can always write.
func (c *Client) receive() {
	defer close(c.ended)
	var err error
	for err == nil {
		var f protocol.Frame
		if f, err = c.conn.Receive(); err == nil {
			err = c.handle(f)
		}
	}
	why := err.Error()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		why = fmt.Sprintf("no sign of life for %v", c.config.Timeout)
	} else if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) {
		why = "it closed the connection; its log says why"
	}
	c.fail(protocol.Errorf(protocol.Unavailable, "lost the GPU server at %s: %s", c.config.Addr, why))
	c.conn.Close()
	c.mu.Lock()
	calls := c.calls
	c.calls = nil
	c.mu.Unlock()
	for _, k := range calls {
		k.finish(nil, c.Err())
	}
}

func (k *call) finish(values []uint64, err error) {
	k.values, k.err = values, err
	if k.then != nil {
		k.then(err)
	}
	close(k.done)
}

func (c *Client) handle(f protocol.Frame) error {
	switch m := f.Message.(type) {
	case *protocol.Heartbeat:
	case *protocol.Welcome:
		if c.welcome.finished() {
			return errors.New("it sent a second welcome")
		}
		c.worker, c.gpus = m.Worker, len(m.Devices)
		for i := 0; c.gpus > 0 && i < max(c.gpus, min(c.config.Devices, protocol.MaxDevices)); i++ {
			d := &Device{c: c, about: m.Devices[i%c.gpus], physical: i % c.gpus}
			d.about.Ordinal, c.devices = i, append(c.devices, d)
		}
		c.answer(protocol.WelcomeTag, &protocol.Answer{})
	case *protocol.Answer:
		c.answer(f.Tag, m)
	case *protocol.Data:
		if f.Tag == 0 {
			return c.conn.SkipPayload(f.Payload)
		}
		c.mu.Lock()
		k := c.calls[f.Tag]
		c.mu.Unlock()
		if k == nil || k.receive == nil {
			return errors.New("it sent data that nobody asked for")
		}
		return k.receive(f.Payload)
	case *protocol.Patch:
		return c.mirrors.Apply(m)
	case *protocol.Printed:
		c.output.add(m)
	case *protocol.Late:
		if g := c.group(m.Group); g != nil {
			g.late.Store(m.Members)
		}
	case *protocol.Cancelled:
		if g := c.group(m.Group); g != nil {
			g.cancelled(m)
		}
	default:
		return fmt.Errorf("it sent a %T", m)
	}
	return nil
}

func (c *Client) answer(tag uint64, a *protocol.Answer) {
	var err error
	if a.Error.Code != 0 {
		if err = &a.Error; a.Fatal {
			c.output.print() // no wait may follow
			c.fail(err)
		}
	}
	c.mu.Lock()
	k := c.calls[tag]
	delete(c.calls, tag)
	c.mu.Unlock()
	if k != nil {
		k.finish(a.Values, err)
	} else {
		c.refuse(err)
	}
}

// refuse keeps the error, if any, of a call that nobody waits for.
func (c *Client) refuse(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.refused = cmp.Or(c.refused, err)
}
