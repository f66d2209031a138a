package engine

import (
	"unsafe"

	"github.com/tutti/tutti/internal/transport"
)

// A link carries frames: a header, then for some kinds an attachment or a body. Both are sent as they
// lie in memory; all targets are little-endian, and the job's handshake compares wire versions.
type frameKind uint8

const (
	// A message is either sent at once, on credit, or offered. The attachment of an offer is the
	// number by which later frames name it in their key, and perhaps a window on its bytes.
	frameEager frameKind = iota + 1
	frameOffer

	// The receiver answers an offer in one of these ways, or by both frameAccept and frameTaken.
	frameAccept // send the bytes from the attached offset on, or put them in the attached window
	frameTaken  // I have read what I needed from your window

	// The sender answers frameAccept.
	frameData    // the next size bytes follow
	frameWritten // they are in your window

	frameCredit // carries credit, and in size the sizeClasses that I would rather have staged than offered
	frameStripe // what follows is spread over size connections
	frameInvite // the windows of my source and destination, or of my tray, for a round of a fused call
	frameShare  // I have written my share of its result
	frameBye    // I am closing the communicator after call number key
	frameAck    // I have all that you sent before your frameBye, and have finished that call too
	frameClosed // in answer to frameBye: I closed it before

	// again may be added to an offer, an acceptance or an invitation. It then has the windows of the last such frame
	// on the link or, for an invitation, on the communicator. They are left out, so that it fits one cache line.
	again frameKind = 0x80
)

type header struct {
	sig     signature
	comm    uint64
	key     uint64 // a collective's number, or a message's tag
	size    uint64 // bytes
	history uint32 // a digest of the communicator's calls, up to this one
	credit  uint16 // returned to the receiver of this frame, in units of creditUnit
	kind    frameKind
	busy    bool // the sender has other work, and would rather that the receiver copied
}

// The words of a header, for the paths that handle it in registers.
const (
	wordCount = iota
	wordForm
	wordComm
	wordKey
	wordSize
	wordTail

	creditShift = 32
	kindShift   = 48
	busyBit     = 1 << 56
	tailMask    = 0x007f_0000_ffff_ffff // its history, and its kind but for again
)

func tail(kind frameKind, history uint32, busy bool) uint64 {
	word := uint64(kind)<<kindShift | uint64(history)
	if busy {
		word |= busyBit
	}
	return word
}

func kindOf(tail uint64) frameKind { return frameKind(tail >> kindShift) }

func (h *header) words() *transport.Head { return (*transport.Head)(unsafe.Pointer(h)) }

// An attachment follows the header of some frames, and is cut to the length that the kind uses.
type attachment struct {
	window transport.Window
	second transport.Window // of an invitation; other frames have only a number there
}

// number returns the number of an offer, or the offset in its answer.
func (a *attachment) number() uint64 { return a.second.Serial }

func (a *attachment) set(w transport.Window, number uint64) { a.window, a.second.Serial = w, number }

const (
	headerSize = int(unsafe.Sizeof(header{}))
	windowSize = int(unsafe.Sizeof(transport.Window{}))
)

// These fail to compile if a header or an attachment outgrows what a link delivers in one piece.
const (
	_ = unsafe.Sizeof(transport.Head{}) - unsafe.Sizeof(header{})
	_ = uint(transport.Grain - unsafe.Sizeof(attachment{}))
)

func (k frameKind) attachmentSize() int {
	switch k {
	case frameOffer, frameAccept:
		return windowSize + 8
	case frameOffer | again, frameAccept | again:
		return 8
	case frameInvite:
		return 2 * windowSize
	}
	return 0
}

func (h *header) bytes() *[headerSize]byte { return (*[headerSize]byte)(unsafe.Pointer(h)) }

func (a *attachment) bytes(k frameKind) []byte {
	start := &a.window
	if k&again != 0 {
		start = &a.second
	}
	return unsafe.Slice((*byte)(unsafe.Pointer(start)), k.attachmentSize())
}

// attachmentAt returns the attachment that lies in a link. Only the fields that its kind uses may be read.
func attachmentAt(b []byte) *attachment { return (*attachment)(unsafe.Pointer(unsafe.SliceData(b))) }

// sameChannel reports whether two messages are received in the order in which they were sent: those
// of a communicator's collectives, and those with one tag.
func (h *header) sameChannel(other *header) bool {
	if h.sig.kind == callMessage {
		return h.comm == other.comm && other.sig.kind == callMessage && h.key == other.key
	}
	return h.comm == other.comm && other.sig.kind != callMessage
}

// Credit bounds the bytes that a peer may have sent and this rank not yet used.
const (
	creditUnit = 256

	sharedCredit  = 2 << 20 / creditUnit // enough to keep a ring busy
	networkCredit = 4 << 20 / creditUnit // 100 Gbit/s for a round trip of 300 µs

	// maxData bounds a frame of an accepted message, and so how long other messages wait behind it.
	maxData = 1 << 20
)

// cost returns the credit that an eager message takes: its bytes, and a unit for its bookkeeping.
func cost(size int) int { return (size+creditUnit-1)/creditUnit + 1 }
