package driver

import "github.com/tutti/tutti/internal/elem"

// Served is implemented by a Driver whose GPU belongs to a server, where the streams of its clients can meet.
type Served interface {
	// Server returns the server's address.
	Server() string
	// Worker names the process that holds the GPU's memory. Only clients with the same worker can meet.
	Worker() [16]byte
	// Join makes the client a member of the group with this name. cancelled, which must not wait, is called before any
	// wait for a stream ends that has skipped a meeting.
	Join(name [16]byte, cancelled func(*Cancellation)) (Group, error)
	// Meet queues this client's parts of some meetings.
	Meet(s Stream, parts []Part) error
}

// A Group is clients whose streams meet. If one of them cancels it or is lost, or two disagree, no more meetings take
// place. A client's streams are then held at theirs until it has cancelled the group too.
type Group interface {
	// ID is for the group's Parts.
	ID() uint64
	// Late returns the members for which a stream of this client has lately been waiting.
	Late() uint32
	// Cancel ends the meetings, and releases this client's streams. It never waits.
	Cancel()
	// Close leaves the group, in which no stream of this client may be waiting.
	Close()
}

// A Cancellation has the two members that have disagreed, if that is why a group has ended.
type Cancellation struct {
	Members    [2]int
	Signatures [2][]byte
}

// A Part is one member's share of a meeting: a fused pass over the buffers of several clients of a worker. Parts
// with the same group, Channel and Number meet.
type Part struct {
	Group           uint64
	Channel, Number uint64
	Member, Members int
	Signature       []byte // the same for all members
	Dst, Src        Range  // either may be empty

	// What the pass does. Only that of member 0 counts.
	In, Out elem.Type
	Op      elem.Op
	Divide  int
	Moves   []Move
}

// A Range is a run of GPU memory.
type Range struct {
	Addr  Ptr
	Bytes int
}

// A Move folds Count elements of some members' sources into some members' destinations. It leaves empty buffers out.
type Move struct {
	Dsts, Srcs   uint32 // sets of members
	DstAt, SrcAt int    // bytes into each buffer
	Count        int
}
