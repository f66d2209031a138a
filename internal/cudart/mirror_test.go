//go:build linux

package cudart

import (
	"errors"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/remotegpu/remotetest"
	"github.com/tutti/tutti/internal/remotegpu/server"
)

func TestMain(m *testing.M) {
	remotetest.Work(&gputest.Host{})
	m.Run()
}

func locked(fn func() error) error {
	state.Lock()
	defer state.Unlock()
	return fn()
}

func TestMirrors(t *testing.T) {
	for _, variable := range remotetest.Serve(t, server.Config{}).Env() {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	thread := &Thread{Device: new(int32), CaptureMode: new(int32)}
	d, err := thread.device()
	if err != nil {
		t.Fatal(err)
	}
	defer delete(state.devices, d.ordinal)
	t.Run("parameters", func(t *testing.T) { testParametersThatStartMirrors(t, thread) })
	t.Run("queueing", func(t *testing.T) { testQueuedWorkKeepsItsResult(t, thread, d) })
}

func testParametersThatStartMirrors(t *testing.T, thread *Thread) {
	const foreach = "_ZN2at6native25multi_tensor_apply_kernel"
	for _, c := range []struct {
		name        string
		bytes       int
		asked, want bool
	}{{foreach, 3368, false, false}, {foreach, 3368, true, true}, {foreach, 16, false, true}, {"_Z3own", 3368, false, true}} {
		addr, err := thread.hostAlloc(64, 0)
		if err == nil && c.asked {
			_, err = thread.pointer(addr)
		}
		if err != nil {
			t.Fatal(err)
		}
		k := &kernel{symbol: &symbol{name: &[]byte(c.name + "\x00")[0]}, params: []driver.Param{{Size: 4}, {Offset: 8, Size: c.bytes}}}
		buffer.As[uintptr](argument)[c.bytes/8-1] = addr + 8
		_, err = k.pack([]uintptr{buffer.Address(argument), buffer.Address(argument)})
		if clear(argument); err != nil || findPinned(addr).mirrored != c.want {
			t.Errorf("%+v: mirrored is %v; the error is %v", c, findPinned(addr).mirrored, err)
		}
	}
}

var argument = make([]byte, 4096) // on no stack, which may move

// Work is queued without the lock. Meanwhile other threads wait for the device, and write to the same mapped page.
func testQueuedWorkKeepsItsResult(t *testing.T, thread *Thread, d *device) {
	for name, queue := range map[string]func(work func() error) error{
		"runtime": func(work func() error) error { return locked(func() error { return d.legacy.queue(work) }) },
		"tutti": func(work func() error) error {
			done, err := Queue(nil, (*Shared)(d.legacy))
			if err != nil {
				return err
			}
			defer done()
			return work()
		},
	} {
		t.Run(name, func(t *testing.T) {
			addr, err := thread.hostAlloc(2, hostMapped)
			if err != nil {
				t.Fatal(err)
			}
			host, first := list[byte](addr, 2), driver.Block{Addr: findPinned(addr).mirror.Addr, Width: 1, Rows: 1, Pitch: 1}
			err = queue(func() error {
				err := errors.Join(locked(d.sync), d.gpu.Fill2D(d.legacy.handle, first, 7), d.gpu.SyncAll())
				host[1] = 9
				return errors.Join(err, locked(d.sync))
			})
			if err := errors.Join(err, locked(d.sync)); err != nil || host[0] != 7 || host[1] != 9 {
				t.Errorf("the memory has %v, want [7 9]; the error is %v", host, err)
			}
		})
	}
}
