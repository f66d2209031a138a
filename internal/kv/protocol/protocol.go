// Package protocol is what workers and servers say to each other, and how they get connected.
//
// A server is no member of the workers' job, since either may die alone. A worker has a [Conn] for each shard, to the
// server that is its primary. It sends requests, and the server answers each, in any order. The primary has a Conn to
// the shard's backup, over which it sends each change.
package protocol

import (
	"time"
	"unsafe"

	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/shard"
	"github.com/tutti/tutti/internal/transport"
)

// version numbers all that is in this package. Workers and servers need the same.
const version = 2

// MaxBody bounds each body of a message.
const MaxBody = 1 << 30

// A Head goes before each message, as it lies in memory.
type Head struct {
	ID uint64 // of the request; in a push that goes to a backup, its delay

	// Number is a push's, among the worker's pushes of its key. With State it is the optimizer's steps. In an answer
	// about a table it is how many ids the next call may have without a Reserve.
	Number uint64

	Rate    float64 // of learning
	Changes uint64  // from a server: that the shard has had
	Key     uint32  // as the worker has declared it
	Block   uint32  // among the shard's blocks of the key
	Sizes   [2]uint32
	Rank    uint32 // of the worker that has made a change, or is Lost
	Verb    Verb
	Status  Status
}

const headSize = int(unsafe.Sizeof(Head{}))

// This fails to compile if a head outgrows a link's.
const _ = uint(transport.MaxHead - headSize)

func (h *Head) bytes() []byte { return (*[headSize]byte)(unsafe.Pointer(h))[:] }

// A Message is a head and up to two bodies: data, then the ids of a table's rows.
type Message struct {
	Head
	Data, IDs []byte
}

// A Verb says what a message is for.
type Verb uint16

// The verbs for data, which may be combined. A push has its gradient as Data, and so has a pull's answer its value.
// A synchronous push with the status Refused is a veto: it has a cause as Data, and voids its round.
const (
	Push Verb = 1 << iota
	Pull
	Peek     // with Pull: make no rows
	Set      // Data is a block's first value
	First    // with Set: keep a copy until each other worker has had it; with Pull: of that copy
	State    // with Set or Pull: of a block's optimizer state, in place of its value
	Residual // likewise, of the worker's residual
	Await    // with Push: answer when its round is complete
	Skip     // the worker's pushes of the key up to Number count as applied

	// Reserve asks a table for room for the ids, and is the only request that it can refuse. The promise replaces the
	// worker's last, and lasts until its next push or pull.
	Reserve
)

// The other verbs. Their arguments and results are JSON.
const (
	Open    Verb = 1<<12 + iota // Opening -> Opened
	Restore                     // checkpoint.Choice -> checkpoint.Restored
	Declare                     // []Declaration -> []Declared
	Meet                        // waits for all workers, and for the backup
	Count                       // -> Counted

	// A checkpoint is Freeze at shard 0 and then at the others, Cut and Write at all, and Finish at all.
	Freeze // Freezing -> Frozen
	Cut    // Draft; after it, pushes go on
	Write  // -> checkpoint.File
	Finish // Draft; without shards it is given up. -> the checkpoint's number, from shard 0

	// Replication is the first of the verbs that only servers use.
	Replication
)

// ForData reports whether v is made of the verbs for data.
func (v Verb) ForData() bool { return v < Open }

// Repeatable reports whether a request may be sent again, to a shard's next primary.
func (v Verb) Repeatable() bool { return v < Freeze }

// A Status says how a request has ended. From Refused on, the answer's Data is the cause.
type Status uint16

// The statuses.
const (
	Done    Status = iota
	Stale          // done, but the gradient was too old and was dropped
	Refused        // nothing has changed
	Lost           // it needs a worker that is gone
	Failed         // the store cannot go on
)

// What a worker closes a Conn with, unless it has failed.
const (
	Left      CloseError = "has closed the store"
	VoterLeft CloseError = "has closed the store, after a failover" // some candidate may still count its vote
	Rerouted  CloseError = "is looking for another server"
)

// Settings are what all workers of a store have in common.
type Settings struct {
	Session     string // names the store from Open to Close
	Workers     int
	Servers     int
	Sync        bool
	Geo         bool // a push is a move to subtract, and a table's rows travel with their optimizer's state
	Staleness   int
	Codec       codec.Codec
	Checkpoints checkpoint.Folder
}

// A Position says how far a shard has come.
type Position struct {
	Origin  string // is new whenever the shard starts from a checkpoint, or from nothing
	Term    int    // counts its primaries
	Changes uint64
}

// After reports whether p is of q's origin, and has a term or a change that q lacks.
func (p Position) After(q Position) bool {
	return p.Origin == q.Origin && (p.Term > q.Term || p.Changes > q.Changes)
}

// An Opening is a worker's first request.
type Opening struct {
	Settings
	Route       Route
	Rank, Shard int
	Home        bool          // the server has the shard's number
	Partner     string        // the address of the shard's other server, if it has two
	Patience    time.Duration // how long the other workers may take to come; 0 is for ever
	Seen        Position      // of the latest answer; zero at first
	Resumed     int           // the checkpoint that the store began from
	Vote        int           // the term in which the worker votes for this server, or 0
	Afresh      bool          // no other server has the shard, so restore it if need be
}

// Opened is the answer to it. Unless the server is the primary, the worker may ask again.
type Opened struct {
	Role     Role
	Position Position
	Cores    float64 // that the server may use
}

// A Role is what a server has of a shard.
type Role uint8

// The roles.
const (
	Empty     Role = iota // nothing of use
	Backup                // of a primary that is alive
	Primary               // and it has admitted the worker
	Candidate             // it has lost touch with the other server, and needs more votes to go on
)

// A Declaration tells a server of a key.
type Declaration struct {
	Spec   shard.Spec
	Number uint32 // that the worker will call it by
	Again  bool   `json:",omitzero"` // the shard has been told before
	Seeded bool   `json:",omitzero"` // the worker has its first value
}

// Declared is the answer to it.
type Declared struct {
	Base      uint64   `json:",omitzero"` // the key's step when the store was opened
	Kept      uint64   `json:",omitzero"` // the worker's latest push that the shard has any part of
	Vetoed    uint64   `json:",omitzero"` // how many of those have changed nothing
	Rate      *float64 `json:",omitzero"` // that the checkpoint has
	Empty     bool     `json:",omitzero"` // the worker is to set its blocks
	Fresh     bool     `json:",omitzero"` // no checkpoint holds it
	Forgotten string   `json:",omitzero"` // the optimizer whose restored state has been dropped
}

// A Loss is steps of a key that a shard had taken, and that died with its servers.
type Loss struct {
	Server int
	Key    string
	First  int
	Last   int
}

// Counted describes a shard.
type Counted struct {
	Keys       map[string]Usage
	Replicated bool // a backup has all of it
}

// Usage is what a key takes.
type Usage struct {
	Rows  int
	Bytes int
}

// UsageOf returns what each key of a shard takes.
func UsageOf(s *shard.Shard) map[string]Usage {
	usage := map[string]Usage{}
	for name, k := range s.Keys {
		var u Usage
		if k.Sparse() {
			u.Rows, u.Bytes = k.Rows.Usage()
		}
		for _, b := range k.Blocks {
			u.Bytes += len(b.Value) + len(b.State)
		}
		usage[name] = u
	}
	return usage
}

// Freezing asks a server to hold back new pushes until the cut.
type Freezing struct {
	Periodic bool // it is declined if another worker has begun such a one since this worker last asked
}

// Frozen is the answer to it.
type Frozen struct {
	Declined bool
	Latest   int          // the newest checkpoint
	Keys     []shard.Meta // with the latest push of each worker that the server has had any part of
	Metadata map[string]string
	Gone     map[int]string // the workers that are, and why
}

// A Draft is a checkpoint in the making.
type Draft struct {
	Name     string
	Manifest checkpoint.Manifest
	Gone     map[int]string // the workers that any shard has lost; one that has moved may still expect them
}
