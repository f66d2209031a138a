// Package protocol is what workers and servers say to each other, and how they get connected.
//
// A server is no member of the workers' job, since either may die alone. Each worker and each server form a
// job of two, a pair, which brings them the engine's transports, liveness and TLS. The worker sends
// requests, and the server answers each, in any order.
package protocol

import (
	"time"

	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/shard"
)

// version numbers all that is in this package. Workers and servers need the same.
const version = 1

// MaxBody bounds each body of a message.
const MaxBody = 1 << 30

// A Head goes before each request and each answer, as it lies in memory.
type Head struct {
	ID     uint64  // of the request
	Number uint64  // a push's, among the worker's pushes of its key; with Lost, the rank of the worker
	Rate   float64 // of learning
	Steps  uint64  // with State: that the optimizer has taken
	Room   uint64  // in an answer about a table: how many ids the next call may have without a Reserve
	Key    uint32  // as the worker has declared it
	Block  uint32  // among the server's blocks of the key
	Sizes  [2]uint32
	Verb   Verb
	Status Status
}

// A Message is a head and up to two bodies: data, then the ids of a table's rows.
type Message struct {
	Head
	Data, IDs []byte
}

// A Verb says what a request asks for.
type Verb uint32

// The verbs for data, which may be combined. A push has its gradient as Data, and so has a pull's answer
// its value.
const (
	Push Verb = 1 << iota
	Pull
	Peek  // with Pull: make no rows
	Set   // Data is a block's first value
	First // with Set: keep a copy until each other worker has had it; with Pull: of that copy
	State // with Set or Pull: of a block's optimizer state, in place of its value

	// Reserve asks a table for room for the ids, and is the only request for data that can be refused. The promise
	// replaces the worker's last, and lasts until its next push or pull.
	Reserve
)

// The other verbs. Their arguments and results are JSON.
const (
	Open    Verb = 1<<8 + iota // Opening
	Restore                    // checkpoint.Choice -> checkpoint.Restored
	Declare                    // Declaration -> Declared
	Meet                       // the number of the meeting -> []Loss
	Leave                      // no request follows
	Count                      // -> map[string]Usage

	// A checkpoint is Freeze at server 0 and then at the others, Write at all, and Finish at all.
	Freeze // Freezing -> Frozen
	Write  // Draft -> checkpoint.File
	Finish // Draft; without shards it is given up. -> the checkpoint's number, from server 0
)

// A Status says how a request has ended. From Refused on, the answer's Data is the cause.
type Status uint32

// The statuses.
const (
	Done    Status = iota
	Stale          // done, but the gradient was too old and was dropped
	Refused        // nothing has changed
	Lost           // it needs a worker that is gone
	Failed         // the store cannot go on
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

// An Opening is a pair's first request.
type Opening struct {
	Settings
	Rank, Server int
	Patience     time.Duration // how long the other workers may take to come; 0 is for ever
	Again        bool          // the worker has had a pair with this server, or with one in its place
	Resumed      int           // with Again: the checkpoint that the store began from
}

// A Declaration tells a server of a key.
type Declaration struct {
	Spec   shard.Spec
	Number uint32 // that the worker will call it by
	Again  bool   // it has been declared to a server in this place
	Seeded bool   // the worker has its first value
	Acked  uint64 // the latest of its pushes that a server in this place has answered, even in part
}

// Declared is the answer to it.
type Declared struct {
	Base      uint64 // the key's step when the store was opened
	Empty     bool   // the worker is to set its blocks
	Fresh     bool   // no checkpoint holds it
	Forgotten string // the optimizer whose restored state has been dropped
}

// A Loss is steps of a key that a server had taken, and that died with it.
type Loss struct {
	Server int
	Key    string
	First  int
	Last   int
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

// Freezing asks a server to hold back new pushes until it has written its shard.
type Freezing struct {
	Periodic bool // it is declined if another worker has begun such a one since this worker last asked
}

// Frozen is the answer to it.
type Frozen struct {
	Declined bool
	Latest   int          // the newest checkpoint
	Keys     []shard.Meta // with the latest push of each worker that the server has had any part of
}

// A Draft is a checkpoint in the making.
type Draft struct {
	Name     string
	Manifest checkpoint.Manifest
}
