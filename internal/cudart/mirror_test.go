//go:build linux

package cudart

import (
	"errors"
	"strings"
	"testing"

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

// Work is queued without the lock. Meanwhile other threads wait for the device, and write to the same mapped page.
func TestWorkThatIsBeingQueuedKeepsItsResult(t *testing.T) {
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
