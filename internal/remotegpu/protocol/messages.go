// Package protocol is what a GPU server and its clients say to each other.
//
// A connection has two parts. First the client proves the server's token and sends a [Hello], which an [Admission]
// answers. The client then sends one bare byte, the server passes the socket to the job's worker process, and the two
// shake hands anew, since TLS cannot move between processes. The worker opens with a [Welcome].
//
// From then on the client sends calls, and does not wait between them. It numbers its own streams, events, modules,
// functions and groups, so making one needs no answer. A call that wants an [Answer] carries a tag. The failure of
// any other comes as an Answer without one.
package protocol

import (
	"github.com/tutti/tutti/internal/gpu/driver"
)

// Limits on fields.
const (
	MaxDevices   = 64
	MaxParams    = 4096 // bytes of a kernel's parameters
	MaxMembers   = 32   // of a meeting
	MaxParts     = 1 << 14
	MaxImage     = 1 << 30
	MaxName      = 4095
	MaxSignature = 32
	MaxRun       = 512 // words
	MaxRuns      = 256 // of a Patch

	maxBytes = 1 << 60 // so that no sum of two sizes overflows
	maxText  = 4 << 10
)

// Limits on what one client holds.
const (
	MaxStreams = 1 << 10
	MaxEvents  = 1 << 16
)

// An ID names one of a client's objects. None is used twice on a connection.
type ID = uint64

// WelcomeTag is that of the Answer which takes the Welcome's place if the worker has no GPUs to offer.
const WelcomeTag = 1

// Before the handover.
type (
	// Hello asks to join a job's worker, or, with no Job, for the server's status.
	Hello struct {
		Job     []byte // a secret that the job's ranks share
		Host    string
		Program string
	}
	// Admission admits a client, unless it has a Refusal.
	Admission struct {
		Refusal string
		Status  []byte // JSON
	}
)

// From a worker.
type (
	// Welcome describes the server.
	Welcome struct {
		Worker  [16]byte // the same for clients that share memory
		Devices []Device
	}
	// Answer ends the call with its tag.
	Answer struct {
		Error  Error // none if its Code is zero
		Fatal  bool  // the GPU runs nothing more for this job
		Values []uint64
	}
	// Data is the next piece of the Download or the Library with its tag, as payload. With no tag it is filler, to be dropped.
	Data struct{}
	// Late says which members of a group keep this client waiting. It holds until the next of that group.
	Late struct {
		Group   ID
		Members uint32
	}
	// Printed is a piece of what the job's kernels have written to standard output, or to standard error.
	Printed struct {
		Error bool
		Text  []byte
	}
	// Cancelled says that no more meetings of a group take place. If that is because two members disagreed, it has
	// their signatures.
	Cancelled struct {
		Group      ID
		Members    [2]int
		Signatures [2][]byte
	}
)

// A Device describes a GPU.
type Device struct {
	driver.Info
	Attributes []int32
}

// Heartbeat is a sign of life, in either direction.
type Heartbeat struct{}

// Patch is what either end has written to mirrored memory. The other stores it as it arrives.
type Patch struct{ Runs []Run }

// A Run is aligned words of a mirror, from word At on.
type Run struct {
	Mirror  ID
	At      int
	Words   []byte
	Changed []uint8 // for each word, the set of its bytes that count
}

// Calls that the worker carries out as they arrive.
type (
	// Alloc is answered with the address of zeroed memory.
	Alloc struct{ Device, Bytes int }
	Free  struct{ Addr driver.Ptr }
	// Reserve is answered with the address of zeroed host memory, which is Addr if the worker can have that.
	Reserve struct {
		ID    ID
		Addr  driver.Ptr
		Bytes int
	}
	// Mirror pins reserved memory and starts its patches. It is answered with the GPU's address for it.
	Mirror struct {
		ID     ID
		Device int
	}
	// Memory is answered with the bytes that are free to the job, and that it may have in all.
	Memory struct{ Device int }
	// Reach lets one GPU use the memory of another.
	Reach struct{ Device, Peer int }

	NewStream struct {
		ID     ID
		Device int
		Urgent bool
	}
	NewEvent struct {
		ID     ID
		Device int
		Timing bool
	}
	// Elapsed is answered with the milliseconds between two events, as the bits of a float32.
	Elapsed struct{ From, To ID }
	// Destroy ends a stream, an event, a module, reserved memory or the membership of a group.
	Destroy struct{ ID ID }

	// Image is the next piece, as payload, of what the next Load loads.
	Image struct{}
	// Load with no Image before it takes the one with that SHA-256 from the server's cache, or is refused with NotCached.
	Load struct {
		ID     ID
		Device int
		Hash   [32]byte
	}
	// Function is answered with the offset and the size of each parameter.
	Function struct {
		ID, Module ID
		Name       string
	}
	// Global is answered with a variable's address and size.
	Global struct {
		Module ID
		Name   string
	}
	// Attribute is answered with a CUfunction_attribute, or sets one.
	Attribute struct {
		Function ID
		Which    int
		Value    int32
		Set      bool
	}
	// Occupancy is answered with how many blocks fit a multiprocessor.
	Occupancy struct {
		Function             ID
		Threads, SharedBytes int
	}

	// Join makes the client a member of the group with this name, whose meetings fail together.
	Join struct {
		ID   ID
		Name [16]byte
	}
	// Cancel ends a group's meetings, and lets go of this client's streams that wait in them, now or later.
	Cancel struct{ Group ID }
	// Release lets a stream go on after a Fence that holds it.
	Release struct{ Stream ID }
)

// Calls that are queued on a stream.
type (
	Launch struct {
		Stream, Function ID
		Grid             driver.Grid
		Cluster          [3]int // blocks; zero for no clusters
		Cooperative      bool
		Params           []byte
	}
	// Copy has two blocks of one shape.
	Copy struct {
		Stream   ID
		Dst      driver.Block
		Src      driver.Ptr
		SrcPitch int
	}
	Fill struct {
		Stream ID
		Dst    driver.Block
		Value  byte
	}
	// Upload has the block's rows, packed, as payload.
	Upload struct {
		Stream ID
		Dst    driver.Block
	}
	// Download brings a Data for each of the block's [Pieces], and then an answer.
	Download struct {
		Stream ID
		Src    driver.Block
	}
	Record struct{ Stream, Event ID }
	Wait   struct{ Stream, Event ID }
	// Fence is answered when the GPU has done the stream's earlier work.
	Fence struct {
		Stream ID
		Hold   bool
	}
	// Meet holds the stream until the meetings of all its parts have taken place.
	Meet struct {
		Stream ID
		Parts  []Part
	}
)

// Library calls one of NVIDIA's libraries: on a stream or, if that is zero, at once on a device. Package library
// describes the request and its reply, which comes as Data before the answer.
type Library struct {
	Stream  ID
	Device  int
	Request []byte
}

// What a meeting is made of.
type (
	Part  = driver.Part
	Range = driver.Range
	Move  = driver.Move
)

// CallBytes is about what the server keeps for a call that waits in a stream, apart from its data.
const CallBytes = 256

// Weight is the same with the data.
func Weight(m Message) int {
	bytes := CallBytes
	switch m := m.(type) {
	case *Launch:
		bytes += len(m.Params)
	case *Library:
		bytes += len(m.Request)
	case *Upload:
		bytes += m.Dst.Width * m.Dst.Rows
	case *Meet:
		for i := range m.Parts {
			bytes += CallBytes + 32*len(m.Parts[i].Moves)
		}
	}
	return bytes
}
