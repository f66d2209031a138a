package gpu

import (
	"slices"
	"sync"

	"github.com/tutti/tutti/internal/gpu/driver"
)

// To free something, the driver waits for all kernels, and refuses other work meanwhile. A kernel that needs its
// proxy to copy would never end. A guarded driver therefore waits outside until no proxy is serving a kernel.
type guarded struct{ driver.Driver }

// proxies are all of this process. The lock keeps them from opening a shift.
var proxies struct {
	sync.Mutex
	all []*Proxy
}

func (g guarded) Free(p driver.Ptr) error      { return undisturbed(g.Driver.Free, p) }
func (g guarded) Unmap(p driver.Ptr) error     { return undisturbed(g.Driver.Unmap, p) }
func (g guarded) Unpin(b []byte) error         { return undisturbed(g.Driver.Unpin, b) }
func (g guarded) Unload(m driver.Module) error { return undisturbed(g.Driver.Unload, m) }

func undisturbed[T any](free func(T) error, what T) error {
	serving := func(p *Proxy) bool { return p.open.Load() != 0 && !isClosed(p.stopped) }
	for wait := (poller{}); ; wait.pause() {
		proxies.Lock()
		if !slices.ContainsFunc(proxies.all, serving) {
			break
		}
		proxies.Unlock()
	}
	defer proxies.Unlock()
	return free(what)
}

func (p *Proxy) register() {
	proxies.Lock()
	defer proxies.Unlock()
	proxies.all = append(proxies.all, p)
}

func (p *Proxy) unregister() {
	proxies.Lock()
	defer proxies.Unlock()
	proxies.all = slices.DeleteFunc(proxies.all, func(other *Proxy) bool { return other == p })
}

func (p *Proxy) openShift(i int) {
	proxies.Lock()
	defer proxies.Unlock()
	p.open.Or(1 << i)
}
