package channels

import (
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/mem"
)

// A port carries the proxy's requests to one peer. A way to let the network read GPU memory would be a third kind.
type port interface {
	put(dst, src, size int) error // offsets into the two windows, checked; complete once the channels have settled
	signal() error                // the peer sees it only after the puts before it
	watch()                       // sees to it that this rank hears when the peer leaves
	leave(how uint64)             // tells the peer that nothing more will come
}

// A mappedPort copies on the GPU, and signals through shared memory.
type mappedPort struct {
	channels      *Channels
	window, table driver.Ptr // the peer's
	inbox         *mem.Pages
	name          mem.PagesName // of inbox, which the peer holds until it closes or dies
}

func (p *mappedPort) put(dst, src, size int) error {
	return p.channels.copies.copy(p.window+driver.Ptr(dst), p.channels.window.Addr+driver.Ptr(src), size)
}

func (p *mappedPort) signal() error {
	err := p.channels.settle()
	if err == nil {
		p.mailbox().signals.Add(1)
	}
	return err
}

func (p *mappedPort) mailbox() *mailbox { return &mailboxes(p.inbox)[p.channels.net.Rank()] }
func (p *mappedPort) watch()            {}
func (p *mappedPort) leave(how uint64)  { p.mailbox().left.Store(how) }
func (p *mappedPort) close() error      { return p.inbox.Close() }
