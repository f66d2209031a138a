package mem

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// A tinyDriver has room for one allocation or mapping.
type tinyDriver struct {
	driver.Driver
	full    bool
	refused func()
}

func (d *tinyDriver) Alloc(int) (driver.Ptr, error) {
	if d.full {
		d.refused()
		return 0, driver.ErrNoRoom
	}
	d.full = true
	return 1, nil
}

func (d *tinyDriver) Map(*driver.Handle) (driver.Ptr, error) { return d.Alloc(1) }
func (d *tinyDriver) Free(driver.Ptr) error                  { d.full = false; return nil }

func TestRoomThatAWaitingStreamHoldsBack(t *testing.T) {
	defer func(d time.Duration) { roomPatience = d }(roomPatience)
	roomPatience = 10 * time.Millisecond
	tiny := &tinyDriver{full: true}
	g := Deferring{tiny}
	for _, take := range []func() (driver.Ptr, error){
		func() (driver.Ptr, error) { return g.Alloc(1) },
		func() (driver.Ptr, error) { return g.Map(nil) },
	} {
		var awaited Cell
		NoteWait(&awaited, 1)
		if err := g.Free(1); err != nil || !tiny.full {
			t.Fatalf("Free was not put off, and returned %v", err)
		}
		tiny.refused = func() {}
		if _, err := take(); !errors.Is(err, driver.ErrNoRoom) || !strings.Contains(err.Error(), "while a stream waits for a peer") {
			t.Errorf("with a stream that waits for good, got the error %v", err)
		}
		tiny.refused = func() { awaited.Store(1) }
		if _, err := take(); err != nil {
			t.Errorf("with a stream that goes on, got the error %v", err)
		}
	}
}
