package p2p

import (
	"errors"
	"unsafe"

	"github.com/tutti/tutti/internal/transport"
)

// A Signature is what the two ends of a message must agree on, besides its length. Only its user knows what it means.
type Signature struct{ Count, Form uint64 }

// An Envelope is what a message is matched by, and what is compared once it has matched.
type Envelope struct {
	Signature Signature
	Tag       uint64
	Digest    uint32 // compared, like the signature
}

// A link carries frames: a header, and for some kinds a body. Both are sent as they lie in memory; all targets are
// little-endian, and the job's handshake compares wire versions.
type frameKind uint8

const (
	frameEager frameKind = iota + 1 // a message, whose bytes are the body

	// The rendezvous. The body of frameRTS gives it a number, which the later frames have as their tag.
	frameRTS     // I have a message; you may read it from the body's window
	frameFIN     // I have read it
	frameCTS     // send it, or put it in the body's window
	frameData    // its next bytes are the body
	frameWritten // it is in your window

	frameCredit  // carries only that
	frameStripe  // what follows is spread over size connections
	frameControl // for the Handler; size is its code
)

// A header is whole words, which the processor can forward from one store to the next load.
type header struct {
	signature Signature
	context   uint64
	tag       uint64
	size      uint64 // bytes
	tail      uint64 // the digest, the credit that is returned, and the kind
}

const (
	headerSize  = int(unsafe.Sizeof(header{}))
	creditShift = 32
	kindShift   = 48
)

func tail(kind frameKind, digest uint32) uint64 { return uint64(kind)<<kindShift | uint64(digest) }

func (h *header) kind() frameKind { return frameKind(h.tail >> kindShift) }
func (h *header) credit() int     { return int(uint16(h.tail >> creditShift)) }
func (h *header) digest() uint32  { return uint32(h.tail) }

func (h *header) set(kind frameKind, context uint64, env *Envelope, size int) {
	h.signature.Count, h.signature.Form = env.Signature.Count, env.Signature.Form
	h.context, h.tag, h.size, h.tail = context, env.Tag, uint64(size), tail(kind, env.Digest)
}

func (h *header) envelope() Envelope { return Envelope{h.signature, h.tag, h.digest()} }

// agrees reports whether two ends of a message say the same of it.
func (h *header) agrees(other *header) bool {
	return h.signature == other.signature && h.size == other.size && h.digest() == other.digest()
}

func (h *header) bytes() *[headerSize]byte { return (*[headerSize]byte)(unsafe.Pointer(h)) }

func headerAt(first *byte) *header { return (*header)(unsafe.Pointer(first)) }

// A rendezvous is the body of frameRTS and of frameCTS.
type rendezvous struct {
	window transport.Window
	number uint64 // in frameCTS, 1 if the window should be written past the cache
}

const rendezvousSize = int(unsafe.Sizeof(rendezvous{}))

func (r *rendezvous) bytes() []byte { return (*[rendezvousSize]byte)(unsafe.Pointer(r))[:] }

// These fail to compile if either outgrows what a link delivers in one piece.
const (
	_ = uint(transport.MaxHead - headerSize)
	_ = uint(transport.Grain - rendezvousSize)
)

// Credit bounds the bytes that a peer may have sent and this rank not yet used.
const (
	creditUnit = 256

	sharedCredit  = 2 << 20 / creditUnit // enough to keep a ring busy
	networkCredit = 4 << 20 / creditUnit // 100 Gbit/s for a round trip of 300 µs

	// maxData bounds a frameData, and so how long other messages wait behind it.
	maxData = 1 << 20
)

// cost returns the credit that an eager message takes: its bytes, and a unit for its bookkeeping.
func cost(size int) int { return int(uint(size+creditUnit-1)/creditUnit) + 1 }

var errProtocol = errors.New("it sent a frame that makes no sense")
