// Package transport defines the link between two ranks. Its subpackages implement it, and
// transporttest holds the tests that each of them must pass.
package transport

import (
	"errors"
	"net"
)

// A Transport makes links.
type Transport interface {
	// Name is the transport's word in TUTTI_TRANSPORT.
	Name() string

	// Open turns an authenticated connection into a link. Both ends call it, and exactly one is the
	// dialer. It blocks no longer than the connection's deadline. On success the link owns conn.
	Open(conn net.Conn, dialer bool) (Link, error)
}

// A Link is an ordered, reliable stream of bytes in each direction. No method blocks, and only one
// goroutine at a time calls them. An error is final; io.EOF means that the peer closed its end.
type Link interface {
	// Send takes as much of head, and then of body, as there is room for, and returns how much that
	// was. What it took reaches the peer with no further call. The caller offers the rest again,
	// unchanged, before anything else. A head has at most MaxHead bytes.
	Send(head, body []byte) (int, error)

	// Peek returns bytes that have arrived, in place: at least least of them, or none. They are valid
	// until the next call of Peek, Release or Read. The caller asks for a whole head, or for at most
	// Grain bytes of a body, so a link that cuts bodies only at multiples of Grain never has to join
	// two parts. A link that copies what it fetches should not fetch much more than want.
	Peek(least, want int) ([]byte, error)

	// Release consumes the first n bytes that Peek returned.
	Release(n int)

	// Arm asks to be woken when bytes arrive and, if room is set, when Send can take more. The caller then
	// sleeps on the result, unless Ready says otherwise.
	Arm(room bool) Wakeup

	// Ready reports whether there is something to do already. The caller lets a microsecond pass after Arm, in which
	// a store of the peer's that missed the request has become visible. One pause serves all links.
	Ready(room bool) bool

	// Disarm ends what Arm began. fired says that the Wakeup's descriptor became ready.
	Disarm(fired bool)

	// Close frees the link, and withdraws all its windows. Bytes that the peer has not consumed may be lost.
	Close() error
}

// Limits on how callers use a Link.
const (
	MaxHead = 56 // the longest head
	Grain   = 64 // a multiple of every element's size
)

// A Wakeup is a descriptor to sleep on until it is readable or, if Write is set, writable.
type Wakeup struct {
	FD    int
	Write bool
	Out   int // if not 0, another descriptor, which ends the sleep when it is writable
}

// A Striper is a Link that can spread its bytes over several connections.
type Striper interface {
	// Add takes over one more connection, like the first, and returns its descriptor. Both ends add
	// the same ones in the same order.
	Add(conn net.Conn) (fd int, err error)

	// Connections counts them, the first included.
	Connections() int

	// StripeSends spreads all later bytes over so many connections. Each end calls it once at most, and
	// its peer calls StripeReceives when it has consumed exactly the bytes that were sent before.
	StripeSends(over int)
	StripeReceives(over int)
}

// A Reader is a Link that can deliver bytes to their destination more cheaply than by way of Peek.
type Reader interface {
	// Read moves bytes that have arrived into p, and returns how many: perhaps none.
	Read(p []byte) (int, error)
}

// A Window names memory that one end of a link has exposed to the other. Only the link that made it
// may read the fields. The zero Window is none. It is a struct, since the compiler keeps no array in registers.
type Window struct {
	Serial uint64 // counts the windows of an end, from 1
	Key    uint64 // names a region of memory
	Place  uint64 // where the window begins
	Bound  uint64 // what limits its use
}

// A Direct is a Link that can move bytes between the two ranks' own memory, with no staging.
type Direct interface {
	// Expose lets the peer read p or, if write is set, also write it. It returns the zero Window if
	// it cannot. It exposes ordinary memory for writing only if Withdraw stops writes at once.
	Expose(p []byte, write bool) Window

	// Withdraw ends what Expose began. If early, the peer has not said that it is done with w, and a
	// Get that ends later than this must fail with ErrWithdrawn.
	Withdraw(w Window, early bool)

	// Get copies from the peer's window, starting off bytes into it, to p. It returns how many more
	// bytes are in place: perhaps none. The caller repeats it for the rest until all are, and starts
	// no other Get or Put meanwhile, unless it calls Abandon.
	Get(p []byte, w Window, off int, stream bool) (int, error)

	// Put is like Get in the other direction. Bytes that it has counted reach the peer's memory before
	// any that are sent later. For both, stream suggests stores that bypass the cache.
	Put(w Window, off int, p []byte, stream bool) (int, error)

	// Abandon gives up an unfinished Get or Put. After it, the link does not touch that p.
	Abandon()
}

// A Prefetcher is a Direct link that can have several Gets under way.
type Prefetcher interface {
	Direct

	// Prefetch starts a Get that the caller will make after those that it has begun or prefetched, and reports whether
	// that is under way. It may be repeated. Abandon gives up all of them.
	Prefetch(p []byte, w Window, off int) bool
}

// A Diagnoser is a Link that can tell when its own end is at fault.
type Diagnoser interface {
	// Diagnose returns what is wrong with this host's hardware, or nil.
	Diagnose() error
}

// A Mapper is a Direct link whose windows may also be reached by loads and stores.
type Mapper interface {
	Direct

	// Map returns the first n bytes of the peer's window. They are valid until the next call on the
	// link of a method other than Map and Exposed.
	Map(w Window, n int) ([]byte, error)

	// Exposed reports whether the peer has still not withdrawn w. Ask after reading from it.
	Exposed(w Window) bool
}

// ErrCorrupt is the final error of a link whose peer is surely at fault.
var ErrCorrupt = errors.New("it wrote outside the rules of the ring")

// Errors of Get, Put and Map that leave the link usable.
var (
	// ErrWithdrawn says that the peer took its window back before the access was over.
	ErrWithdrawn = errors.New("the peer withdrew its memory")

	// ErrRefused says that the window cannot be reached after all, so the bytes have to be sent.
	ErrRefused = errors.New("the peer's memory cannot be reached")
)
