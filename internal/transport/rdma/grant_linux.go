package rdma

import (
	"errors"
	"time"

	"github.com/tutti/tutti/internal/transport/rdma/verbs"
)

// A grant lets peers read some bytes.
type grant struct {
	key    uint32
	memory lease
	window *verbs.Window // nil if the key is the region's own
}

// grant exposes p. loop is a path from the card to itself.
func (c *card) grant(p []byte, loop verbs.Path) (g grant, err error) {
	if len(p) <= c.maxWindow { // a bind that is refused would end the use of windows
		g.window = c.window(loop)
	}
	if g.window == nil {
		if g.memory, err = c.lease(p, verbs.RemoteRead); err == nil {
			g.key = g.memory.RemoteKey
		}
		return g, err
	}
	if g.memory, err = c.lease(p, verbs.BindWindows); err != nil {
		c.recycle(g.window)
		return g, err
	}
	if g.key, err = c.bind(g.window, g.memory.Region, p); err != nil {
		_ = g.window.Close()
		g.memory.end()
		return c.grant(p, loop) // now without windows
	}
	return g, nil
}

// revoke ends a grant at once. It returns the grant's window, if that can be used again.
func (c *card) revoke(g grant) *verbs.Window {
	defer g.memory.end()
	if g.window == nil {
		return nil
	}
	if _, err := c.bind(g.window, g.memory.Region, nil); err != nil {
		_ = g.window.Close()
		return nil
	}
	return g.window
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
