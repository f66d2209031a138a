package rdma

import (
	"errors"
	"time"

	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// An export lets peers read some bytes.
type export struct {
	key    uint32
	memory registration
	window *verbs.Window // nil if the key is the region's own
	span   span          // under which that region may be kept
}

// export exposes p. loop is a path from the card to itself.
func (c *card) export(p []byte, loop verbs.Path) (e export, err error) {
	if len(p) <= c.maxWindow { // a bind that is refused would end the use of windows
		e.window = c.window(loop)
	}
	if e.window == nil {
		if e.span, e.memory.Region = c.takeKept(p); e.memory.Region == nil {
			e.memory, err = c.acquire(p, verbs.RemoteRead)
		}
		if err == nil {
			e.key = e.memory.RemoteKey
		}
		return e, err
	}
	if e.memory, err = c.acquire(p, verbs.BindWindows); err != nil {
		c.recycle(e.window)
		return e, err
	}
	if e.key, err = c.bind(e.window, e.memory.Region, p); err != nil {
		_ = e.window.Close()
		e.memory.end()
		return c.export(p, loop) // now without windows
	}
	return e, nil
}

// revoke ends an export. If early, its key is invalid at once. It returns the export's window, if that can be used again.
func (c *card) revoke(e export, early bool) *verbs.Window {
	if !early && c.keep(e.span, e.memory.Region) {
		return nil
	}
	defer e.memory.end()
	if e.window == nil {
		return nil
	}
	if _, err := c.bind(e.window, e.memory.Region, nil); err != nil {
		_ = e.window.Close()
		return nil
	}
	return e.window
}

// window returns one that is bound to nothing, or nil if none can be had.
func (c *card) window(loop verbs.Path) *verbs.Window {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.binder == nil && c.bindErr == nil {
		c.bindErr = c.openBinder(loop)
	}
	if c.bindErr != nil {
		return nil
	}
	if n := len(c.windows) - 1; n >= 0 {
		w := c.windows[n]
		c.windows = c.windows[:n]
		return w
	}
	w, _ := c.NewWindow()
	return w
}

func (c *card) recycle(w *verbs.Window) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.windows = append(c.windows, w)
}

func (c *card) openBinder(loop verbs.Path) (err error) {
	if c.binderCQ, err = c.NewCQ(1); err != nil {
		return err
	}
	if c.binder, err = c.NewQP(c.binderCQ, loop, verbs.Shape{Sends: 2}); err != nil {
		return err
	}
	return c.binder.Connect(loop, c.binder.Address)
}

// bindLimit is far beyond what a working card takes, even an emulated one on a busy host.
const bindLimit = 5 * time.Second

// bind points w at p, and waits until that has happened. One failure ends the use of windows.
func (c *card) bind(w *verbs.Window, r *verbs.Region, p []byte) (key uint32, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.bindErr != nil {
		return 0, c.bindErr
	}
	key, err = c.binder.Bind(w, r, p)
	for start := time.Now(); err == nil; {
		late := time.Since(start) > bindLimit
		var done []verbs.Completion
		switch done, err = c.binderCQ.Poll(); {
		case len(done) > 0 && done[0].Status == verbs.Success:
			return key, nil
		case len(done) > 0 || late:
			err = errors.New("a window could not be bound")
		}
	}
	c.bindErr = errors.Join(err, c.binder.Close())
	return 0, err
}
