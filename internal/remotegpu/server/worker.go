package server

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/kernels"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/remotegpu/libhost"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// A worker holds one job's share of the GPUs.
type worker struct {
	host      driver.Host
	quota     int
	output    *output
	addresses clientAddresses
	modules   moduleCache
	loader    libhost.Loader
	welcome   func() (*protocol.Welcome, error)
	devices   [protocol.MaxDevices]func() (*device, error)
	changed   chan struct{} // a report is due
	kernels   atomic.Uint64
	passes    atomic.Uint64
	grouping  sync.Mutex // guards groups; taken before a group's own lock
	groups    map[[16]byte]*group

	mu      sync.Mutex
	clients map[*client]bool
	past    report // with the traffic of the clients that have left
	staging []*staging
}

// A device is a GPU that the job has used.
type device struct {
	driver.Runtime
	ordinal           int
	kernels           *kernels.Set
	abortFlag         kernels.AbortFlag // never set: a meeting that is cancelled is not launched
	spare, spareTimed chan driver.Event // for points

	libraries libhost.Device
}

// Work is all that a worker process does. It returns when its server has gone.
func Work(host driver.Host) error {
	var o orders
	if err := json.NewDecoder(os.Stdin).Decode(&o); err != nil {
		return fmt.Errorf("a worker is started only by tutti gpu serve: %w", err)
	}
	control, err := unixConn(os.NewFile(controlFD, "control"))
	if err != nil {
		return fmt.Errorf("the worker's socket to its server: %w", err)
	}
	key, err := protocol.WorkerKey(o.Secret, o.TLS)
	if err != nil {
		return err
	}
	w := newWorker(host, o.Quota)
	w.addresses.takeUp()
	w.loader.Places, w.modules.file = o.Libraries, os.NewFile(cacheFD, "modules")
	if w.output, err = captureOutput(); err != nil {
		return fmt.Errorf("capturing what kernels print: %w", err)
	}
	go w.sendReports(control)
	for {
		conn, err := nextClient(control)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		go w.greet(conn, key)
	}
}

func newWorker(host driver.Host, quota int) *worker {
	w := &worker{host: host, quota: quota, changed: make(chan struct{}, 1), clients: map[*client]bool{}, groups: map[[16]byte]*group{}}
	w.welcome = sync.OnceValues(w.describe)
	for i := range w.devices {
		w.devices[i] = sync.OnceValues(func() (*device, error) { return openDevice(host, &w.loader, i) })
	}
	return w
}

func (w *worker) describe() (*protocol.Welcome, error) {
	welcome := new(protocol.Welcome)
	rand.Read(welcome.Worker[:])
	count, err := w.host.Count()
	for i := 0; i < min(count, protocol.MaxDevices) && err == nil; i++ {
		var d protocol.Device
		d.Info, d.Attributes, err = w.host.Describe(i)
		welcome.Devices = append(welcome.Devices, d)
	}
	return welcome, err
}

// device opens a GPU on first use, since that takes some of its memory.
func (w *worker) device(ordinal int) (*device, error) {
	if welcome, _ := w.welcome(); ordinal >= len(welcome.Devices) {
		return nil, protocol.Errorf(protocol.InvalidDevice, "there is no GPU %d; the server has %d", ordinal, len(welcome.Devices))
	}
	return w.devices[ordinal]()
}

func openDevice(host driver.Host, loader *libhost.Loader, ordinal int) (_ *device, err error) {
	d := &device{ordinal: ordinal, abortFlag: kernels.AbortFlag{Key: 1}, spare: make(chan driver.Event, 256), spareTimed: make(chan driver.Event, 256)}
	d.libraries.Loader, d.libraries.Enter = loader, d.enter
	if d.Runtime, err = host.Open(ordinal); err != nil {
		return nil, err
	}
	if d.kernels, err = kernels.Load(d); err != nil {
		return nil, err
	}
	d.abortFlag.Addr, err = d.allocZeroed(8)
	return d, err
}

// allocZeroed returns memory that is zero for every stream.
func (d *device) allocZeroed(bytes int) (driver.Ptr, error) {
	s, err := d.NewStream(true) // its own, so that it waits for no other client's
	if err != nil {
		return 0, err
	}
	defer d.CloseStream(s)
	p, err := d.Alloc(bytes)
	if err != nil {
		return 0, err
	}
	if err := errors.Join(d.Zero(s, p, bytes), d.Sync(s)); err != nil {
		return 0, errors.Join(err, d.Free(p))
	}
	return p, nil
}

// greet shakes hands with a client, if it has come through, and serves it.
func (w *worker) greet(conn net.Conn, key *handshake.Key) {
	if conn == nil {
		w.leave(nil)
		return
	}
	socket, err := protocol.NewSocket(conn)
	if err != nil {
		w.leave(nil)
		return
	}
	var timeout time.Duration
	impatient := time.AfterFunc(handshake.Timeout, func() { socket.Close() })
	stream, err := key.Server(socket, func(greeting []byte) []byte {
		timeout = protocol.TimeoutOf(greeting)
		return nil
	})
	if impatient.Stop(); err != nil || socket.LimitWrites(timeout) != nil { // a live client always reads
		socket.Close()
		w.leave(nil)
		return
	}
	w.serve(protocol.NewConn(socket, stream), timeout)
}

// leave counts a client out.
func (w *worker) leave(c *client) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.past.Left++; c != nil {
		delete(w.clients, c)
		w.past.Received += c.conn.Received.Load()
		w.past.Sent += c.conn.Sent.Load()
	}
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

func (w *worker) report() report {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := w.past
	r.Clients, r.Kernels, r.Passes = len(w.clients), w.kernels.Load(), w.passes.Load()
	for c := range w.clients {
		r.Received += c.conn.Received.Load()
		r.Sent += c.conn.Sent.Load()
	}
	return r
}

func (w *worker) sendReports(control net.Conn) {
	for tick, reports := time.Tick(reportPeriod), json.NewEncoder(control); reports.Encode(w.report()) == nil; {
		select {
		case <-tick:
		case <-w.changed:
		}
	}
}

// charge counts bytes against the job's quota. refund takes them off.
func (w *worker) charge(bytes int) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.quota > 0 && bytes > w.quota-w.past.Memory {
		return protocol.Errorf(protocol.OutOfMemory, "out of memory: the job holds %d bytes and asks for %d more, but its quota on the GPU server is %d",
			w.past.Memory, bytes, w.quota)
	}
	w.past.Memory += bytes
	return nil
}

func (w *worker) refund(bytes int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.past.Memory -= bytes
}

// noteFault tells all clients of the job's first fault, and lets go of the streams that wait for one another. Its
// caller may hold a group's lock.
func (w *worker) noteFault(a *protocol.Answer) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.past.Fault != "" {
		return
	}
	w.past.Fault = a.Error.Text
	go func() {
		clients := keys(&w.mu, w.clients)
		for _, c := range clients {
			c.conn.Add(0, a, nil)
			c.conn.Nudge()
		}
		for _, c := range clients {
			for _, m := range keys(&c.mu, c.memberships) {
				m.group.giveUp()
				m.release()
			}
		}
	}()
}
